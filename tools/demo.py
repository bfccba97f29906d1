"""`make demo`: one answer flows through a killed rank. It needs no cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in one paragraph how a rowing crew keeps its rhythm."
KILL_AT_CHUNK = 15
OARLOCK = [sys.executable, "-m", "oarlock.cli"]


def free_ports() -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return [one.getsockname()[1], other.getsockname()[1]]


def wait_until_ready(server: "subprocess.Popen[bytes]", probes: str) -> bool:
    said = ""
    while server.poll() is None:
        time.sleep(0.25)
        try:
            status = httpx.get(f"{probes}/status", trust_env=False).json()
        except httpx.TransportError:
            continue
        if status["phase"] == "Ready":
            return True
        if status["message"] not in ("", said):
            print(" ", said := status["message"], flush=True)
    return False


def ask(api: str) -> Iterator[str]:
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 120, "seed": 1, "stream": True}
    body |= {"temperature": 0.3, "min_tokens": 80}
    with httpx.stream("POST", f"{api}/v1/chat/completions", json=body, timeout=120, trust_env=False) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))["choices"][0]["delta"].get("content") or ""


def show(api: str, probes: str) -> bool:
    victim = httpx.get(f"{probes}/status", trust_env=False).json()["ranks"][1]["pid"]
    print(f"\n> {QUESTION}\n")
    answer, pause_s, last = "", 0.0, time.monotonic()
    for index, text in enumerate(ask(api)):
        if index > KILL_AT_CHUNK:
            pause_s = max(pause_s, time.monotonic() - last)
        answer, last = answer + text, time.monotonic()
        print(text, end="", flush=True)
        if index == KILL_AT_CHUNK:
            os.kill(victim, signal.SIGKILL)
            print(f" [kill -9 {victim}: rank 1]", end="", flush=True)
    same = answer == "".join(ask(api))
    print(f"\n\nThe stream paused for {pause_s:.2f} s.", end=" ")
    print(f"Asked again with no fault, the model gives {'the same' if same else 'A DIFFERENT'} answer.")
    print(f"\n$ oarlock status {probes}", flush=True)
    subprocess.run([*OARLOCK, "status", probes], check=True)
    return same


def main() -> int:
    port, probe_port = free_ports()
    words = [
        "serve",
        MODEL,
        "--tensor-parallel-size",
        "2",
        "--port",
        str(port),
        "--probe-port",
        str(probe_port),
    ]
    print("$ oarlock", *words, flush=True)
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen([*OARLOCK, *words], stderr=log) as server:
        try:
            probes = f"http://127.0.0.1:{probe_port}"
            if wait_until_ready(server, probes):
                return 0 if show(f"http://127.0.0.1:{port}", probes) else 1
            log.seek(0)
            print(log.read(), file=sys.stderr)
            return 1
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
