"""Real `oarlock serve` processes on free ports.

with serve(folder, "--dtype", "float32", ranks=2) as server:
    httpx.post(f"{server.url}/v1/completions", json=...)
"""

import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

START_TIMEOUT_S = 280
_http = httpx.Client(timeout=30, trust_env=False)
_ports = iter(random.SystemRandom().sample(range(10000, 29000, 4), 4000))  # none is handed out twice


def wait_for(condition, what="the condition", timeout_s=120):
    """Polls until `condition()` is truthy, and returns its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_s} s for {what}.")
        time.sleep(0.05)
    return value


def free_port(count=1):
    """The first of up to four free ports in a row, below those that the kernel hands out."""
    while True:
        first = next(_ports)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """One member of a group. It starts at once; leaving a `with` block ends it."""

    def __init__(self, model, *flags, env=None, host="127.0.0.1", port=None):
        self.port = port or free_port(2)
        authority = f"[{host}]" if ":" in host else host
        self.url = f"http://{authority}:{self.port}"
        self.probe_url = f"http://{authority}:{self.port + 1}"
        self._folder = tempfile.TemporaryDirectory(prefix="oarlock-test-")
        self._log = Path(self._folder.name, "log")
        self.termination_log = Path(self._folder.name, "termination-log")
        command = [sys.executable, "-m", "oarlock.cli", "serve", model, "--host", host, "--port", self.port]
        command += ["--termination-log", self.termination_log, *flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            for member in (self, *self.workers):
                print(member.log[-8000:], file=sys.stderr)
        self.stop()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def probe(self, path):
        """The status code of a path on the probe port, or None if nothing listens."""
        with contextlib.suppress(httpx.TransportError):
            return _http.get(self.probe_url + path).status_code

    def status(self):
        return _http.get(f"{self.probe_url}/status").json()

    def wait_status(self, condition, what="a status", timeout_s=START_TIMEOUT_S):
        """The first /status for which `condition` holds. Fails at once if the server exits."""

        def check():
            if self.process.poll() is not None:
                raise RuntimeError(f"The server exited with {self.process.returncode}:\n{self.log[-8000:]}")
            with contextlib.suppress(httpx.TransportError):
                status = self.status()
                return status if condition(status) else None

        return wait_for(check, what, timeout_s)

    def wait_ready(self, after_epoch=0):
        return self.wait_status(lambda s: s["phase"] == "Ready" and s["epoch"] > after_epoch, "phase Ready")

    def rank_pid(self, rank):
        return self.status()["ranks"][rank]["pid"]

    def children(self):
        """Unlike the API process's helpers, these do not come and go."""
        return psutil.Process(self.process.pid).children()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        for worker in self.workers:
            worker.stop()
        if self.process.poll() is None:
            descendants = self.descendants()
            self.process.kill()
            self.process.wait()
            wait_for(lambda: not any(map(is_running, descendants)), "the server's children to end")
        self._folder.cleanup()


def group_flags(ranks, nodes, node_rank, master_port, master_addr="127.0.0.1"):
    return (
        *("--tensor-parallel-size", ranks, "--nnodes", nodes, "--node-rank", node_rank),
        *("--master-addr", master_addr, "--master-port", master_port),
    )


@contextlib.contextmanager
def serve(model, *flags, ranks=1, nodes=1, env=None):
    """A ready group. Yields its leader, whose `workers` are the other members."""
    master_port = free_port(2)

    def start(node_rank):
        return Server(model, *flags, *group_flags(ranks, nodes, node_rank, master_port), env=env)

    with start(0) as leader:
        leader.master_port = master_port
        leader.workers += map(start, range(1, nodes))
        leader.wait_ready()
        yield leader
