"""Between the API process and rank 0.

Admission has checked and bounded every value here, so nothing below it checks again. Each epoch has a
socket of its own, at `GroupState.core_address`: rank 0 binds a PAIR there.
"""

from typing import Literal

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: int  # 0 only scores the prompt
    min_tokens: int = 0
    stop_token_ids: list[int] = []  # the model's end tokens too, unless they are ignored
    seed: int = 0  # fits in int64
    temperature: float = 0.0  # 0 is greedy; otherwise at least 0.01
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] = []
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None


class Span(Struct, frozen=True, kw_only=True):
    """Prompt positions whose input is not their token: the client's embeddings, or an image."""

    start: int
    length: int
    digest: bytes  # of all that decides the span's content
    data: bytes  # [length, hidden] float32 embeddings, or a resized image's [height, width, 3] uint8
    grid: tuple[int, int, int] | None = None  # an image's patches in time, height and width


class Request(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """One choice. `len(prompt) + sampling.max_tokens` is within the context limit."""

    id: int  # made by the server, never by a client; fits in int64
    prompt: list[int]  # never empty; valid ids under spans too
    sampling: Sampling
    generated: list[int] = []  # in an earlier epoch; fewer than max_tokens
    spans: list[Span] = []  # in order, not overlapping
    cache_salt: str = ""
    priority: int = 0
    constrained: bool = False  # each token waits for a Mask
    alone: bool = False  # suspected of killing ranks: has no batch-mates until it has passed a decode


class Abort(Struct, frozen=True, tag=True):
    request_id: int


class Mask(Struct, frozen=True, tag=True):
    """What a grammar allows once `num_generated` tokens have been generated: `forced`, then one of `bits`."""

    request_id: int
    num_generated: int
    bits: bytes  # token t is bit t % 8 of byte t // 8; tokens past the end are refused
    forced: list[int] = []

    @property
    def reach(self) -> int:
        """How many tokens have been generated when `bits` applies."""
        return self.num_generated + len(self.forced)

    def covers(self, num_generated: int) -> bool:
        return self.num_generated <= num_generated <= self.reach

    def bits_at(self, num_generated: int) -> bytes:
        forced = self.forced[num_generated - self.num_generated :]
        return only_token(forced[0]) if forced else self.bits


def only_token(token: int) -> bytes:
    return bytes(token // 8) + bytes([1 << token % 8])


Command = Request | Abort | Mask  # sent in lists; ids that have finished are ignored


class Logprobs(Struct, frozen=True, array_like=True):
    """Before penalties and temperature. Always finite."""

    logprob: float
    rank: int  # 1 is the likeliest
    top_ids: list[int]
    top_logprobs: list[float]


class Output(Struct, frozen=True, array_like=True):
    request_id: int
    token: int | None  # None under max_tokens 0, and with "error"
    finish: Literal["stop", "length", "error"] | None = None  # error: no token was possible
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # for prompt[1:], with the first token


class Load(Struct, frozen=True, array_like=True):
    """The scheduler's state after a step. Counts of events are since the last report."""

    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0
    num_preemptions: int = 0
    num_step_tokens: int = 0


class Outputs(Struct, frozen=True, array_like=True):
    """Sent after each step, and after an abort that leaves nothing to run."""

    outputs: list[Output]
    load: Load
    started: dict[int, int] = {}  # requests that this step began, with their tokens found in the cache
    started_at: float = 0.0  # time.monotonic() when the step was planned
