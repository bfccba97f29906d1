"""Time from a rank's fault to the next token, beside RecreateGroup and beside another server's restart.

    python benchmarks/recovery.py [--runs N] [--peer 'vllm serve MODEL --port {port}']

Two ranks on this machine, with default timeouts. The fault strikes rank 1 in the middle of a stream.
In place, the time runs to that stream's next token. Otherwise the stream is lost, a new server is started
as soon as the failure shows, and the time runs to its first token.
"""

import argparse
import contextlib
import itertools
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.faults import Faults, Stream
from support.servers import Server, free_port, wait_for

FAULTS = {"kill": "rank killed", "raise": "rank raises", "freeze": "rank frozen", "spin": "rank stalled"}
BODY = {"prompt": "A river is", "max_tokens": 40, "ignore_eos": True, "temperature": 0}
PEER_START_TIMEOUT_S = 1200
IDLE_S = 10
LOAD_S, LOAD_STREAMS = 20, 8


def first_token_at(url: str, process: "subprocess.Popen[bytes]") -> float:
    def answers() -> bool:
        if process.poll() is not None:
            sys.exit(f"{process.args!r} exited with {process.returncode}.")
        with contextlib.suppress(httpx.TransportError):
            return client.post(f"{url}/v1/completions", json=BODY | {"max_tokens": 1}).status_code == 200
        return False

    with httpx.Client(timeout=120, trust_env=False) as client:
        wait_for(answers, "a first token", PEER_START_TIMEOUT_S)
    return time.monotonic()


def in_place(model: str, faults: Faults, runs: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {action: [] for action in FAULTS}
    with Server(model, "-tp", 2, "--max-restarts", 1000, env=faults.env) as server:
        server.wait_ready()
        undisturbed = Stream(server.url, BODY).answer()
        for _, action in itertools.product(range(runs), FAULTS):
            faults.arm(1, action, after=20)
            stream = Stream(server.url, BODY)
            assert stream.answer() == undisturbed
            # Tokens that were on their way at the fault prove nothing.
            _, resumed_at = max(itertools.pairwise(stream.arrivals), key=lambda pair: pair[1] - pair[0])
            times[action].append(resumed_at - faults.fired_at)
        report_upkeep(server)
    return times


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def report_upkeep(server: Server) -> None:
    supervisor = psutil.Process(server.process.pid)
    ranks = [psutil.Process(rank["pid"]) for rank in server.status()["ranks"]]
    before = [cpu_s(process) for process in (supervisor, *ranks)]
    time.sleep(IDLE_S)
    own, *theirs = ((cpu_s(p) - s) / IDLE_S for p, s in zip((supervisor, *ranks), before, strict=True))
    print(f"At rest the supervisor uses {own:.1%} of a core, and a rank at most {max(theirs):.1%}.")

    def checking_and_all_s() -> tuple[float, float]:
        beats = [
            thread.user_time + thread.system_time
            for rank in ranks
            for thread in rank.threads()
            if Path(f"/proc/{rank.pid}/task/{thread.id}/comm").read_text() == "oarlock-beat\n"
        ]
        assert len(beats) == len(ranks)
        return cpu_s(supervisor) + sum(beats), sum(map(cpu_s, [supervisor, *server.children()]))

    # As on a cluster, an operator follows the status and a kubelet probes once a second.
    with httpx.stream("GET", f"{server.probe_url}/status?watch=1", trust_env=False):
        streams = [Stream(server.url, BODY | {"max_tokens": 4000}).flowing() for _ in range(LOAD_STREAMS)]
        start = checking_and_all_s()
        for _ in range(LOAD_S):
            assert server.probe("/readyz") == 200
            time.sleep(1)
        checking_s, all_s = (end - s for end, s in zip(checking_and_all_s(), start, strict=True))
    assert not any(stream.done or stream.error for stream in streams)
    print(f"Under load, supervisor and beat threads take {checking_s / all_s:.2%} of the group's CPU time.\n")


def recreated(model: str, faults: Faults, runs: int) -> dict[str, list[float]]:
    def start() -> tuple[Server, float]:
        server = Server(model, "-tp", 2, "--restart-policy", "RecreateGroup", env=faults.env)
        servers.enter_context(server).wait_ready()
        return server, first_token_at(server.url, server.process)

    times: dict[str, list[float]] = {action: [] for action in FAULTS}
    with contextlib.ExitStack() as servers:
        server, _ = start()
        for _, action in itertools.product(range(runs), FAULTS):
            faults.arm(1, action, after=20)
            assert Stream(server.url, BODY).wait().error
            server, answered_at = start()
            times[action].append(answered_at - faults.fired_at)
    return times


def peer_restarts(command: str, runs: int) -> list[float]:
    """From the end of all its processes to its next first token. The first start only warms its caches."""
    times = []
    for _ in range(runs + 1):
        port, started_at = free_port(), time.monotonic()
        words = shlex.split(command.replace("{port}", str(port)))
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
            try:
                times.append(first_token_at(f"http://127.0.0.1:{port}", peer) - started_at)
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for process in psutil.Process(peer.pid).children(recursive=True):
                        process.kill()
                peer.kill()
    return times[1:]


def cell(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} s ({max(times):.2f} s)" if times else "not run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=5, help="of each fault, in place")
    parser.add_argument("--recreate-runs", type=int, default=2)
    parser.add_argument("--peer", help="a command that serves the same model on {port}")
    parser.add_argument("--peer-runs", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        healed = in_place(args.model, Faults(folder), args.runs)
        rebuilt = recreated(args.model, Faults(folder), args.recreate_runs)
    peer = peer_restarts(args.peer, args.peer_runs) if args.peer else []
    print("Median (worst), from the fault to the next token.\n")
    print("| fault | `InPlace`: streams go on | `RecreateGroup`: streams fail |\n|---|---|---|")
    for action, name in FAULTS.items():
        print(f"| {name} | {cell(healed[action])} | {cell(rebuilt[action])} |")
    if peer:
        ratio = statistics.median(peer) / statistics.median(healed["kill"])
        print(f"\nThe peer restarts in {cell(peer)}, {ratio:.0f} times the recovery from a killed rank.")


if __name__ == "__main__":
    main()
