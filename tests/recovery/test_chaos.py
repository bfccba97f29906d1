"""`make chaos`: mixed streaming load under random rank faults."""

import os
import re
import signal
import threading
from collections import Counter
from pathlib import Path
from random import Random

import httpx
import psutil
import pytest

from support.faults import REASONS, SHORT_BOUNDS, Stream, mixed_requests, run_all
from support.servers import is_running, serve, wait_for

NUM_FAULTS = int(os.environ.get("CHAOS_FAULTS", 200))
NUM_RANKS = 3
WEIGHTS = {"kill": 6, "raise": 4, "segfault": 2, "freeze": 3, "spin": 1, "sleep": 1, "hold_gil": 1}
MAX_GROWTH_MB = 40  # of all processes together, for allocators that keep what they once needed


class Load:
    def __init__(self, url, bodies, answers):
        self.tally = Counter(right=0, lost=0, wrong=0, hung=0)
        self._stopping = False
        self._clients = [
            threading.Thread(target=self._repeat, args=(url, *pair), daemon=True)
            for pair in zip(bodies, answers, strict=True)
        ]
        self._lock = threading.Lock()
        for client in self._clients:
            client.start()

    def stop(self):
        self._stopping = True
        for client in self._clients:
            client.join()

    def _repeat(self, url, body, answer):
        while not self._stopping:
            stream = Stream(url, body).wait()
            if stream.error or not stream.done:
                print("failed:", repr(stream.error))
                outcome = "hung" if isinstance(stream.error, httpx.TimeoutException) else "lost"
            else:
                outcome = "right" if stream.answer() == answer else "wrong"
            with self._lock:
                self.tally[outcome] += 1


def inject(server, faults, random):
    """One fault in a step, and sometimes a second in the recovery from it. Returns what should be named."""
    epoch, rank = server.status()["epoch"], random.randrange(NUM_RANKS)
    [action] = random.choices(list(WEIGHTS), list(WEIGHTS.values()))
    expected = [(rank, REASONS[action])]
    if random.random() < 0.1:
        other, second = (rank + 1) % NUM_RANKS, random.choice(["kill", "raise", "freeze"])
        faults.arm(other, second, at=random.choice(["load", "warm_up"]))
        expected.append((other, REASONS[second]))
    # A request that sees three crashes and no token is condemned by design, so each epoch gets some steps.
    steps = random.randrange(10, 60)
    if action in ("kill", "freeze") and random.random() < 0.5:  # from outside, at any instruction
        server.wait_status(lambda status: status["ranks"][0]["step"] > steps)
        os.kill(server.rank_pid(rank), signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    else:
        faults.arm(rank, action, after=steps)
    failures = server.wait_ready(after_epoch=epoch)["failures"]
    return expected, [(f["rank"], f["reason"]) for f in failures if f["epoch"] >= epoch]


def own_memory_kb(process):
    """Without mapped files, whose share depends on what else on the machine has torch loaded."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    shares = dict(re.findall(r"(Pss_\w+): +(\d+)", rollup))
    return int(shares["Pss_Anon"]) + int(shares["Pss_Shmem"])


def holdings(server):
    """Of a fresh epoch at rest. The API process's helpers come and go, so only zombies among them count."""
    epoch = server.status()["epoch"]
    os.kill(server.rank_pid(0), signal.SIGKILL)
    server.wait_ready(after_epoch=epoch)
    run_all(server.url, mixed_requests()[:1])
    supervisor = psutil.Process(server.process.pid)
    processes = [supervisor, *supervisor.children()]
    helpers = [p for p in server.descendants() if p not in processes]
    api = next(p for p in processes if "oarlock.server" in p.cmdline())
    return Counter(
        processes=len(processes) + sum(not is_running(helper) for helper in helpers),
        descriptors=sum(p.num_fds() for p in processes) - sum(h.ppid() != api.pid for h in helpers),
        memory_mb=sum(map(own_memory_kb, processes)) >> 10,
    )


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_nothing_is_lost_wrong_hung_or_leaked(llama, faults):
    random, bodies = Random(int(os.environ.get("CHAOS_SEED", 0))), mixed_requests(length=120)
    flags = ("--dtype", "bfloat16", "--max-restarts", 10 * NUM_FAULTS, *SHORT_BOUNDS)
    with serve(llama, *flags, ranks=NUM_RANKS, env=faults.env) as server:
        answers = run_all(server.url, bodies)
        before = holdings(server)
        load, reasons, misnamed = Load(server.url, bodies, answers), Counter(), 0
        while reasons.total() < NUM_FAULTS:
            expected, named = inject(server, faults, random)
            reasons.update(reason for _, reason in expected)
            misnamed += named != expected
            print(f"{reasons.total():4} {named}", *([] if named == expected else ["expected", expected]))
        load.stop()
        leaked = holdings(server)
        leaked.subtract(before)
        descendants = server.descendants()
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_for(lambda: not any(map(is_running, descendants)), "every child to end")
    print(f"\nfaults: {dict(reasons)}, misnamed: {misnamed}")
    print(f"requests: {dict(load.tally)}\ngrowth: {dict(leaked)}")
    assert load.tally["right"] == load.tally.total() > 0
    assert misnamed == 0
    assert leaked["processes"] <= 0 and leaked["descriptors"] <= 0 and leaked["memory_mb"] < MAX_GROWTH_MB
