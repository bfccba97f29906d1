"""A server in a comparison: a shell command that the benchmark starts and ends, or a URL."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import tempfile
import time

import httpx
import psutil

START_TIMEOUT_S = 1800


def _free_ports() -> int:
    """The first of ten in a row, below those that Linux gives to outgoing connections."""
    while True:
        first = random.randrange(10000, 20000, 10)
        with contextlib.suppress(OSError):
            for port in range(first, first + 10):
                socket.create_server(("127.0.0.1", port)).close()
            return first


class Contender:
    def __init__(self, description: str) -> None:
        self.name, _, self.source = description.partition("=")
        if not self.source:
            raise ValueError(description)
        self.is_command = not self.source.startswith(("http://", "https://"))
        self.url = self.source.rstrip("/").removesuffix("/v1")
        self.model = ""
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, fields: dict[str, object]) -> float:
        """Seconds from the command to its first answer."""
        started_at = time.perf_counter()
        with tempfile.TemporaryFile() as log, httpx.Client(timeout=START_TIMEOUT_S) as client:
            if self.is_command:
                fields = fields | {"port": _free_ports()}
                self.url, command = f"http://127.0.0.1:{fields['port']}", self.source
                for name, value in fields.items():
                    command = command.replace(f"{{{name}}}", str(value))
                started_at = time.perf_counter()
                self._process = subprocess.Popen(
                    command,
                    shell=True,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            while not self._answers(client):
                elapsed_s = time.perf_counter() - started_at
                if not self._process or self._process.poll() is not None or elapsed_s > START_TIMEOUT_S:
                    log.seek(0)
                    raise SystemExit(
                        f"{log.read()[-3000:].decode(errors='replace')}\n{self.name} does not answer."
                    )
                time.sleep(max(0.02, elapsed_s / 100))
        return time.perf_counter() - started_at

    def _answers(self, client: httpx.Client) -> bool:
        with contextlib.suppress(httpx.HTTPError):
            self.model = client.get(f"{self.url}/v1/models").raise_for_status().json()["data"][0]["id"]
            body = {"model": self.model, "prompt": "Hello", "max_tokens": 1}
            return client.post(f"{self.url}/v1/completions", json=body).is_success
        return False

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def memory_bytes(self) -> int:
        """Proportional set sizes, so that a page which its processes share counts once."""
        total = 0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def cpu_s(self) -> float:
        total = 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    def stop(self) -> None:
        if self._process:
            processes = self._processes()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)
            for process in psutil.wait_procs(processes, timeout=5)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
            self._process = None
