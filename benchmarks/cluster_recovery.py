"""Time from the loss of a pod or node to the next token, on the throw-away cluster.

tools/with-cluster python benchmarks/cluster_recovery.py [--runs N] [--faults NAME ...]

The group is SmolLM2-135M-Instruct on two pods with default timeouts. Where the leader lives on, the time
runs to the open stream's next token; where it is lost, to the first token of a client that keeps trying.
"""

import argparse
import itertools
import statistics
import sys
import time

from support.cluster import Cluster, connect, installed, is_ready, machines, name_of, until
from support.deployment import ONE_THREAD, Deployment, Stream

# A fault: the member that it hits, and what is done to the member's node, if anything.
FAULTS = {
    "worker-deleted": (1, None),
    "leader-deleted": (0, None),
    "worker-node-cut": (1, "cut"),
    "leader-node-off": (0, "stop"),
}
UNDO = {"cut": "heal", "stop": "start"}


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
    until("a new group", lambda: chat.pod_names() - old_pods)
    return until("an answer", lambda: chat.healthy() and chat.stream(1).wait().arrivals)[0]


def measure(system: Cluster, chat: Deployment, fault: str) -> tuple[float, str]:
    member, harm = FAULTS[fault]
    victim, old_pods = chat.ready().member(member), chat.pod_names()
    node, epoch = victim["spec"]["nodeName"], chat.probe(chat.member(0))["epoch"]
    with_operator = harm is not None and system.acting_operator()["spec"]["nodeName"] == node
    stream = chat.stream(2000).flows()

    started = time.monotonic()
    if harm:
        machines(harm, node)
    else:  # With a longer grace the pod would serve until its streams or its replacement were ready.
        chat.cluster.kubectl("delete", "pod", name_of(victim), "--grace-period=1", "--wait=false")
    seconds = (resumed_at(chat, stream, epoch) if member else answered_at(chat, old_pods)) - started
    fate = "lost" if stream.open else "error" if stream.error else "went on"

    if harm:
        machines(UNDO[harm], node)
        chat.cluster.kubectl("wait", "--for=delete", f"pod/{name_of(victim)}", "--timeout=180s")
        chat.cluster.kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=180s")
        until("both operators", lambda: all(map(is_ready, system.operator_pods())))
    print(f"{fault}: {seconds:.1f} s" + ", with the acting operator's node" * with_operator, file=sys.stderr)
    return seconds, fate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    options = parser.parse_args()

    with connect() as connected:
        if not connected.throw_away:
            parser.error("this cuts nodes off, so it runs only on the throw-away cluster")
        with installed(connected) as system, system.new_namespace("benchmark") as cluster:
            # With three nodes, one that is still avoided after its run would leave too few.
            chat = Deployment.create(
                cluster, "chat", group={"size": 2}, engine=ONE_THREAD, recovery={"avoidNodeSeconds": 5}
            )
            rows = {f: [measure(system, chat, f) for _ in range(options.runs)] for f in options.faults}

    print("| fault | runs | median, s | worst, s | open stream |\n|---|---|---|---|---|")
    for fault, runs in rows.items():
        times, fates = zip(*runs, strict=True)
        figures = f"{len(times)} | {statistics.median(times):.1f} | {max(times):.1f}"
        print(f"| {fault} | {figures} | {', '.join(sorted(set(fates)))} |")


if __name__ == "__main__":
    main()
