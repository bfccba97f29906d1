"""Times `oarlock serve` on one GPU, over HTTP, with a Llama-3.1-8B shape in bfloat16 and random weights.

It writes a 16 GB checkpoint under TMPDIR, so that a restart reads its weights as a real one does.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import httpx

T = TypeVar("T")

LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY = 32, 4096, 14336, 32, 8, 128256
KV_WIDTH = HIDDEN // HEADS * KV_HEADS
LAYER_WEIGHTS = LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV_WIDTH + 3 * MLP)
STEP_BYTES = 2 * (LAYER_WEIGHTS + VOCABULARY * HIDDEN)
KV_BYTES_PER_TOKEN = 2 * LAYERS * 2 * KV_WIDTH
STREAMS, LENGTH, LONG_PROMPT = 256, 256, 8192


def apart(function: Callable[..., T], *args: object) -> T:
    """Runs in a process of its own, so that this one never holds the GPU's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure_card() -> tuple[str, float, float]:
    """Its name, the GB/s of a large copy, and the TFLOP/s of a large product."""
    import torch
    import triton

    def seconds(work: Callable[[], object]) -> float:
        return float(triton.testing.do_bench(work, warmup=5, rep=20, return_mode="median")) / 1e3

    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.randn(2, 1 << 28, device="cuda")
    copy_s, product_s = seconds(lambda: target.copy_(source)), seconds(lambda: square @ square)
    name = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    return name, 2 * source.nbytes / copy_s / 1e9, 2 * 8192**3 / product_s / 1e12


def write_checkpoint(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=131072,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            folder, max_shard_size="5GB"
        )
    tokenizer = Tokenizer(models.BPE({f"Ġ{token}": token for token in range(VOCABULARY)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="Ġ2").save_pretrained(folder)


def time_transformers(folder: Path) -> float:
    """Output tokens a second of `generate`, with all the streams as one batch, which needs no padding."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    prompts = torch.randint(VOCABULARY, (STREAMS, LENGTH), device="cuda")
    for length in (4, LENGTH):  # the first warms up
        start = time.perf_counter()
        settings = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False, "pad_token_id": 0}
        model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings).cpu()
    return STREAMS * LENGTH / (time.perf_counter() - start)


@contextmanager
def serve(folder: Path, port: int) -> Iterator[None]:
    command = [sys.executable, "-m", "oarlock.cli", "serve", str(folder), "--served-model-name", "model"]
    with subprocess.Popen([*command, "--device", "cuda", "--port", str(port)], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            else:
                sys.exit("The server did not start.")
            yield
        finally:
            server.terminate()


async def stream(port: int, prompt_len: int, output_len: int, victim: int | None = None) -> list[float]:
    """When each piece of the reply arrived. The process `victim` is killed after the twentieth."""
    request = {
        "model": "model",
        "prompt": random.choices(range(VOCABULARY), k=prompt_len),  # so no prefix is ever cached
        "max_tokens": output_len,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps(request)
    # A bare socket, because an HTTP library would be the bottleneck.
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    arrivals, reply = [], bytearray()
    while piece := await reader.read(1 << 16):
        reply += piece
        if b'"text"' in piece:
            arrivals.append(time.perf_counter())
            if victim and len(arrivals) == 20:
                os.kill(victim, signal.SIGKILL)
    writer.close()
    if b'"completion_tokens":%d' % output_len not in reply:
        raise RuntimeError(f"A reply was cut short: {reply[-500:]!r}")
    return arrivals


async def time_one_stream(port: int) -> float:
    arrivals = await stream(port, LENGTH, LENGTH)
    return (LENGTH - 1) / (arrivals[-1] - arrivals[0])


async def time_many_streams(port: int) -> float:
    start = time.perf_counter()
    await asyncio.gather(*(stream(port, LENGTH, LENGTH) for _ in range(STREAMS)))
    return STREAMS * LENGTH / (time.perf_counter() - start)


async def time_prefill(port: int) -> float:
    start = time.perf_counter()
    return (await stream(port, LONG_PROMPT, 1))[0] - start


async def time_recovery(port: int) -> float:
    """The longest silence in a stream whose rank is killed."""
    async with httpx.AsyncClient(trust_env=False) as client:
        status = (await client.get(f"http://127.0.0.1:{port + 1}/status")).json()
    arrivals = await stream(port, LENGTH, LENGTH, victim=status["ranks"][0]["pid"])
    return max(later - earlier for earlier, later in pairwise(arrivals))


def median(measure: Callable[[int], Any], port: int, runs: int) -> float:
    results = [float(asyncio.run(measure(port))) for _ in range(runs)]
    print(measure.__name__, *(f"{result:.4g}" for result in results), file=sys.stderr)
    return statistics.median(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=18000, help="the server takes this one and the next")
    parser.add_argument("--checkpoint", type=Path, help="where to keep the checkpoint between runs")
    options = parser.parse_args()
    card, copy_rate, product_rate = apart(measure_card)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.checkpoint or Path(scratch)
        if not (folder / "tokenizer.json").exists():
            apart(write_checkpoint, folder)
        with serve(folder, options.port):
            one = median(time_one_stream, options.port, 3)
            prefill_s = median(time_prefill, options.port, 5)
            many = median(time_many_streams, options.port, 3)
            recovery_s = median(time_recovery, options.port, 3)
        baseline = apart(time_transformers, folder)

    context_bytes = 1.5 * LENGTH * KV_BYTES_PER_TOKEN
    one_rate = one * (STEP_BYTES + context_bytes) / 1e9
    many_rate = many * (STEP_BYTES / STREAMS + context_bytes) / 1e9
    prefill_rate = LONG_PROMPT * 2 * (LAYER_WEIGHTS + LAYERS * HIDDEN * LONG_PROMPT) / prefill_s / 1e12
    print(f"{card}: copies {copy_rate:,.0f} GB/s, multiplies at {product_rate:.0f} TFLOP/s.\n")
    print("| work | result | target | against the card |\n|---|---|---|---|")
    print(f"| 1 stream | {one:.0f} tokens/s | 175 | {one_rate:,.0f} GB/s |")
    print(f"| {STREAMS} streams | {many:,.0f} output tokens/s | 12,000 | {many_rate:,.0f} GB/s |")
    print(f"| the same against transformers' {baseline:,.0f} | {many / baseline:.1f} times | 3 times | |")
    prefill = f"{prefill_s * 1e3:.0f} ms, {prefill_rate / product_rate:.0%} of the matmul rate"
    print(f"| prefill of {LONG_PROMPT:,} tokens | {prefill} | 70% | {prefill_rate:.0f} TFLOP/s |")
    print(f"| rank killed, to the next token | {recovery_s:.1f} s | 10 s | |")


if __name__ == "__main__":
    main()
