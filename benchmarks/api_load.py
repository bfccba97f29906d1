"""What the API process spends as streams, prompts and refused bodies grow.

    python benchmarks/api_load.py [--model MODEL] [-- FLAGS OF THE SERVER]

CPU time is that of the API process with its helpers, and memory is the growth of its resident set. /health is
polled every 50 ms throughout, from a thread of its own.
"""

import argparse
import asyncio
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.servers import serve

POLL_S = 0.05
NUM_NEW_TOKENS = 16


def cpu_s(api: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in (api, *api.children(recursive=True)))


@contextlib.contextmanager
def row(name: str, url: str, api: psutil.Process) -> Iterator[None]:
    health_s, sizes, is_done = [0.0], [api.memory_info().rss], False

    def watch(client: httpx.Client) -> None:
        while not is_done:
            health_s.append(client.get(f"{url}/health").raise_for_status().elapsed.total_seconds())
            sizes.append(api.memory_info().rss)
            time.sleep(POLL_S)

    with httpx.Client(trust_env=False, timeout=60) as client, ThreadPoolExecutor() as pool:
        started, cpu_before, watching = time.perf_counter(), cpu_s(api), pool.submit(watch, client)
        try:
            yield
        finally:
            is_done = True
        took_s = time.perf_counter() - started
        watching.result()
    print(
        f"| {name} | {took_s:.2f} s | {cpu_s(api) - cpu_before:.2f} s "
        f"| {(max(sizes) - sizes[0]) / 2**20:.1f} MiB | {1000 * max(health_s):.0f} ms |",
        flush=True,
    )


async def post(port: int, path: str, fields: dict[str, Any], expected: bytes) -> None:
    """On a bare socket, because a full client for each of 1,000 streams would take the server's cores."""
    body = json.dumps(fields).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    answer = await reader.read()
    writer.close()
    assert expected in answer, answer[-500:]


async def complete(port: int, prompts: list[str]) -> None:
    fields = {"max_tokens": NUM_NEW_TOKENS, "ignore_eos": True, "temperature": 0, "stream": True}
    expected = b'"finish_reason":"length"'
    await asyncio.gather(*(post(port, "/v1/completions", fields | {"prompt": p}, expected) for p in prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    with serve(options.model, *options.flags) as server:
        [api] = [child for child in server.descendants() if child.cmdline()[-1] == "oarlock.server"]
        asyncio.run(complete(server.port, ["Warm up"] * 8))
        print(f"The idle API process holds {api.memory_info().rss / 2**20:.0f} MiB.\n")
        print("| Load | Time | API CPU time | API memory | Slowest /health |\n|---|---|---|---|---|")
        for num_streams in (100, 1000):
            with row(f"{num_streams:,} streams of {NUM_NEW_TOKENS} tokens, opened at once", server.url, api):
                asyncio.run(complete(server.port, [f"{i:04} is" for i in range(num_streams)]))
        for num_tokens in (500, 5000):
            with row(f"A prompt of {num_tokens:,} tokens", server.url, api):
                asyncio.run(complete(server.port, [f"{num_tokens}" + " river" * num_tokens]))
        for name, text in (("words", "river " * 1_000_000), ("one word", "r" * 6_000_000)):
            chat = {"messages": [{"role": "user", "content": text}]}
            with row(f"A 6 MB message of {name}, refused", server.url, api):
                asyncio.run(post(server.port, "/v1/chat/completions", chat, b"maximum context length"))
        with httpx.Client(trust_env=False) as client, row("1,000 scrapes of /metrics", server.url, api):
            for _ in range(1000):
                client.get(f"{server.url}/metrics").raise_for_status()


if __name__ == "__main__":
    main()
