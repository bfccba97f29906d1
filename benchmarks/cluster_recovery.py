"""Time from the loss of a pod or node to the next token, on the throw-away cluster.

tools/with-cluster python benchmarks/cluster_recovery.py [--runs N] [--faults NAME ...]

The group is SmolLM2-135M-Instruct on two ranks with default timeouts. Where the leader lives on, the time
runs to the open stream's next token; where it is lost, to the first token of a client that keeps trying.
A node that holds the whole group is powered off at the worst moment, just after it has renewed its Lease.
"""

import argparse
import itertools
import statistics
import sys
import time

from support.cluster import Cluster, connect, installed, is_ready, machines, name_of, until
from support.deployment import ONE_THREAD, Deployment, Stream, whole_group_on

# In a group of two pods: the member that is hit, and what is done to its node, if anything.
MEMBER_FAULTS = {
    "worker-deleted": (1, None),
    "leader-deleted": (0, None),
    "worker-node-cut": (1, "cut"),
    "leader-node-off": (0, "stop"),
}
# In a group of one pod: whether its node has the acting operator too.
GROUP_FAULTS = {"group-node-off": False, "group-and-operator-node-off": True}
FAULTS = [*MEMBER_FAULTS, *GROUP_FAULTS]


def resumed_at(chat: Deployment, stream: Stream, epoch: int) -> float:
    """The end of the stream's longest pause. A deleted worker serves on for a moment, so tokens
    just after the fault prove nothing."""

    def restarted() -> bool:
        status = chat.probe(leader)
        return status["epoch"] > epoch and status["phase"] == "Ready"

    leader = chat.member(0)
    until("the ranks to restart", restarted)
    arrivals = stream.flows().close().arrivals
    return max(itertools.pairwise(arrivals), key=lambda pair: pair[1] - pair[0])[1]


def answered_at(chat: Deployment, old_pods: set[str]) -> float:
    """A deleted leader answers for a moment longer, so the client begins once its successor is ready."""
    until("a new group", lambda: any(is_ready(pod) and name_of(pod) not in old_pods for pod in chat.pods()))
    return until("an answer", lambda: chat.healthy() and chat.stream(1).wait().arrivals)[0]


def await_renewal(cluster: Cluster, node: str) -> None:
    path = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}"
    before = cluster.read(path)
    until("the node to renew its Lease", lambda: cluster.read(path) != before)


def measure(system: Cluster, chat: Deployment, member: int, harm: str | None) -> tuple[float, str]:
    victim, old_pods = chat.ready().member(member), chat.pod_names()
    node, epoch = victim["spec"]["nodeName"], chat.probe(chat.member(0))["epoch"]
    with_operator = harm is not None and system.acting_operator()["spec"]["nodeName"] == node
    stream = chat.stream(2000).flows()
    if len(old_pods) == 1:
        await_renewal(system, node)

    started = time.monotonic()
    if harm:
        machines(harm, node)
    else:  # With a longer grace the pod would serve until its streams or its replacement were ready.
        chat.cluster.kubectl("delete", "pod", name_of(victim), "--grace-period=1", "--wait=false")
    seconds = (resumed_at(chat, stream, epoch) if member else answered_at(chat, old_pods)) - started
    fate = "lost" if stream.open else "error" if stream.error else "went on"
    print(f"  {seconds:.1f} s" + ", with the acting operator's node" * with_operator, file=sys.stderr)

    if harm:  # A boot is also the quickest way back for a node that was only cut off.
        system.start_node(node)
    return seconds, fate


def run_fault(system: Cluster, cluster: Cluster, fault: str, runs: int) -> list[tuple[float, str]]:
    """Each run has a new deployment, so none meets the backoff or the avoided node of the one before."""
    print(fault, file=sys.stderr)
    results = []
    for run in range(runs):
        spec = {"group": {"size": 2}, "engine": ONE_THREAD}
        if fault in GROUP_FAULTS:
            acting = system.acting_operator()["spec"]["nodeName"]
            node = next(n for n in map(name_of, system.get("nodes")) if (n == acting) == GROUP_FAULTS[fault])
            spec = whole_group_on(node)
        chat = Deployment.create(cluster, f"{fault}-{run}", **spec)
        results.append(measure(system, chat, *MEMBER_FAULTS.get(fault, (0, "stop"))))
        chat.delete()
        cluster.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    options = parser.parse_args()

    with connect() as connected:
        if not connected.throw_away:
            parser.error("this cuts nodes off, so it runs only on the throw-away cluster")
        with installed(connected) as system, system.new_namespace("benchmark") as cluster:
            rows = {fault: run_fault(system, cluster, fault, options.runs) for fault in options.faults}

    print("| fault | runs | median, s | worst, s | open stream |\n|---|---|---|---|---|")
    for fault, runs in rows.items():
        times, fates = zip(*runs, strict=True)
        figures = f"{len(times)} | {statistics.median(times):.1f} | {max(times):.1f}"
        print(f"| {fault} | {figures} | {', '.join(sorted(set(fates)))} |")


if __name__ == "__main__":
    main()
