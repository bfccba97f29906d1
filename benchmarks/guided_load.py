"""What guided decoding costs: /health under a mixed load, and constrained against plain throughput.

    python benchmarks/guided_load.py [--seconds 300] [--rounds 5] [-- FLAGS OF THE SERVER]

The load starts four requests of 40 tokens each second: one plain, and one each with guided_choice,
guided_json and json_object. Every reply is checked. For throughput, plain and constrained rounds
alternate, with the same prompts and the same number of tokens, and the medians are compared.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import httpx
import jsonschema
import pydantic_core

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.servers import serve

RIVERS = ["Nile", "Amazon", "Danube"]
RIVER = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "km": {"type": "integer", "maximum": 9999}},
    "required": ["name", "km"],
    "additionalProperties": False,
}
MIX = [{}, {"guided_choice": RIVERS}, {"guided_json": RIVER}, {"response_format": {"type": "json_object"}}]
LONG_LIST = {"guided_json": {"type": "array", "items": RIVER, "minItems": 100}}  # never ends early
HEALTH_INTERVAL_S = 0.05


async def ask(client: httpx.AsyncClient, seed: int, max_tokens: int, fields: dict[str, Any]) -> Any:
    body = {
        "messages": [{"role": "user", "content": f"Question {seed}: name a long river, in JSON."}],
        "max_tokens": max_tokens,
        "seed": seed,
        "guided_decoding_backend": "lm-format-enforcer",
    }
    return (await client.post("/v1/chat/completions", json=body | fields)).raise_for_status().json()


def obeys(reply: Any, fields: dict[str, Any]) -> bool:
    """JSON that ran out of tokens must be the start of an object."""
    text, is_cut = reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"] == "length"
    if not fields or "guided_choice" in fields:
        return not fields or text in RIVERS
    try:
        value = pydantic_core.from_json(text, allow_partial=True) if is_cut else json.loads(text)
    except ValueError:
        return False
    schema = {"type": "object"} if is_cut else fields.get("guided_json", {"type": "object"})
    return bool(jsonschema.Draft202012Validator(schema).is_valid(value))


async def mixed_load(client: httpx.AsyncClient, seconds: int) -> tuple[list[bool], list[float]]:
    async def one(second: int, fields: dict[str, Any]) -> bool:
        await asyncio.sleep(second)
        return obeys(await ask(client, second, 40, fields), fields)

    load = asyncio.gather(*(one(second, fields) for second in range(seconds) for fields in MIX))
    health_s = []
    while not load.done():
        await asyncio.sleep(HEALTH_INTERVAL_S)
        started = time.perf_counter()
        (await client.get("/health")).raise_for_status()
        health_s.append(time.perf_counter() - started)
    return await load, health_s


async def tokens_per_s(client: httpx.AsyncClient, num_requests: int, fields: dict[str, Any]) -> float:
    started = time.perf_counter()
    fields = fields | {"temperature": 0}
    replies = await asyncio.gather(*(ask(client, seed, 96, fields) for seed in range(num_requests)))
    num_tokens: int = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return num_tokens / (time.perf_counter() - started)


async def measure(url: str, seconds: int, rounds: int) -> bool:
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as client:
        verdicts, health_s = await mixed_load(client, seconds)
        cuts_ms = [1000 * cut for cut in statistics.quantiles(health_s, n=100, method="inclusive")]
        print("| Load | Replies that obey | /health p50 | /health p99 | /health max |\n|---|---|---|---|---|")
        print(
            f"| {seconds} s | {sum(verdicts)} of {len(verdicts)} | {cuts_ms[49]:.1f} ms "
            f"| {cuts_ms[98]:.1f} ms | {1000 * max(health_s):.1f} ms |\n"
        )
        print("| Requests at once | Plain tokens/s | Constrained tokens/s | Share kept |\n|---|---|---|---|")
        for num_requests in (1, 16):
            kinds: list[dict[str, Any]] = [{"ignore_eos": True}, LONG_LIST]
            rates = [[await tokens_per_s(client, num_requests, k) for k in kinds] for _ in range(1 + rounds)]
            plain, constrained = map(statistics.median, zip(*rates[1:], strict=True))  # the first warms up
            print(f"| {num_requests} | {plain:.0f} | {constrained:.0f} | {constrained / plain:.0%} |")
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    with serve(options.model, *options.flags) as server:
        all_obey = asyncio.run(measure(server.url, options.seconds, options.rounds))
        restarts = server.status()["restarts"]
    print(f"\nRestarts: {restarts}")
    sys.exit(0 if all_obey and not restarts else 1)


if __name__ == "__main__":
    main()
