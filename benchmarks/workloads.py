"""What the servers are asked to do, and the client that asks it."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
from hardware import Costs, Hardware

RATE, FIRST, FIRST_P99, GAP_P99 = (
    "tokens/s",
    "ms to the first token",
    "p99 ms to the first token",
    "p99 ms between tokens",
)


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt: int  # tokens, about
    output: int
    measures: tuple[str, ...] = (RATE,)
    body: dict[str, Any] = field(default_factory=dict)
    chat: bool = False
    stream: bool = True
    shared: int = 0  # tokens that all prompts begin with, which the server has seen just before
    load: float = 0.0  # random arrivals that ask for this share of the hardware's limit; 0 is all at once

    def limit_s(self, costs: Costs, hardware: Hardware) -> float:
        """Prompts at the limit of arithmetic, then each decode step at the lower of the two limits."""
        context = self.shared + self.prompt + self.output / 2
        prefill_s = self.requests * costs.prefill_s(hardware, self.prompt, self.shared)
        decode_s = (self.output - 1) * costs.decode_s(hardware, self.requests, context)
        return max(prefill_s, costs.decode_s(hardware, 1, 0)) + decode_s

    def limits(self, costs: Costs, hardware: Hardware) -> dict[str, float]:
        seconds = self.limit_s(costs, hardware)
        return {RATE: self.requests * self.output / seconds, FIRST: seconds * 1e3}


_LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 40}
_SCHEMA = {"type": "object", "properties": {"numbers": _LIST}, "required": ["numbers"]}
_JSON = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": _SCHEMA}}

QUICK = [
    Workload("1 stream", 1, 64, 128),
    Workload("8 streams", 8, 64, 64),
    Workload("32 streams", 32, 64, 64),
    Workload("2,000-token prompt", 1, 2000, 1, (FIRST,)),
]
WIDE = [
    Workload("chat", 5, 23, 41, chat=True),
    Workload("chat, not streamed", 5, 23, 41, chat=True, stream=False),
    Workload("not streamed", 5, 23, 41, stream=False),
    Workload("top-p", 5, 23, 41, body={"temperature": 0.8, "top_p": 0.9, "top_k": 0, "min_p": 0}),
    Workload("penalties", 5, 23, 41, body={"presence_penalty": 0.5, "frequency_penalty": 0.5}),
    Workload("logprobs", 5, 23, 41, chat=True, body={"logprobs": True, "top_logprobs": 5}),
    Workload("JSON schema", 5, 23, 41, chat=True, body={"response_format": _JSON, "ignore_eos": False}),
    Workload("shared prefix", 5, 23, 41, shared=700),
    Workload("10-token prompt", 1, 10, 1, (FIRST,)),
    Workload("8,000-token prompt", 1, 8000, 1, (FIRST,)),
    Workload("random arrivals", 16, 47, 29, (FIRST_P99, GAP_P99), load=0.2),
]


class Refused(Exception):
    """The server did not do what was asked."""


class Client:
    """Shares the cores with the server, so it parses nothing until an answer has ended."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, words: list[str]) -> None:
        self.session, self.url, self.model, self.words = session, url, model, words

    async def ask(self, work: Workload, prompt: str, output: int) -> tuple[int, list[float]]:
        """The tokens generated, and the times of the request and of each piece of its answer."""
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": output,
            "temperature": 0,
            "ignore_eos": True,
        }
        body |= {"messages": [{"role": "user", "content": prompt}]} if work.chat else {"prompt": prompt}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if work.stream else {}
        path = "/v1/chat/completions" if work.chat else "/v1/completions"
        times, pieces = [time.perf_counter()], []
        async with self.session.post(self.url + path, json=body | work.body) as response:
            async for piece in response.content.iter_any():
                if piece.strip(b":\r\n"):  # llama.cpp sends an empty comment after 30 s of silence
                    times.append(time.perf_counter())
                pieces.append(piece)
        text = b"".join(pieces).decode()
        events = [line[5:] for line in text.split("\n") if line.startswith("data:") and '"usage"' in line]
        if response.status != 200 or (work.stream and not events):
            raise Refused(f"{response.status}: {text[-300:]}")
        usage = json.loads(events[-1] if work.stream else text).get("usage") or {}
        if usage.get("completion_tokens") != output:
            raise Refused(f"{output} tokens were asked for, and the usage is {usage}")
        return output, times

    async def run(self, work: Workload, seed: int, limit_s: float) -> dict[str, float]:
        """A seed gives every server the same prompts and arrivals, which none has seen before."""
        chance = random.Random(f"{work.name} {seed}")
        prefix, *endings = (
            "".join(chance.choices(self.words, k=count))
            for count in [work.shared, *[work.prompt] * work.requests]
        )
        if prefix:
            await self.ask(work, prefix, 1)
        span_s = limit_s / work.load if work.load else 0

        async def arrive(prompt: str, delay_s: float) -> tuple[int, list[float]]:
            await asyncio.sleep(delay_s)
            return await self.ask(work, prompt, work.output)

        start = time.perf_counter()
        answers = await asyncio.gather(*(arrive(prefix + end, chance.uniform(0, span_s)) for end in endings))
        firsts = [1e3 * (times[1] - times[0]) for _, times in answers]
        gaps = [1e3 * (later - at) for _, times in answers for at, later in pairwise(times[1:])]
        return {
            RATE: sum(tokens for tokens, _ in answers) / (max(times[-1] for _, times in answers) - start),
            FIRST: statistics.median(firsts),
            FIRST_P99: _p99(firsts),
            GAP_P99: _p99(gaps),
        }


def _p99(values: list[float]) -> float:
    return sorted(values)[int(0.99 * len(values))] if values else 0.0
