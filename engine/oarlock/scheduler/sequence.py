"""A request's progress, as the scheduler sees it."""

from dataclasses import dataclass, field
from typing import Literal

from oarlock.messages.requests import Logprobs, Mask, Request


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    order: tuple[int, int]  # lower runs first, and is preempted last
    tokens: list[int]  # the prompt, then every token that has been collected
    alone: bool
    num_pending: int = 0  # tokens that are planned, and not yet collected
    num_chunks_in_flight: int = 0
    mask: Mask | None = None
    has_started: bool = False
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    # What it holds. The ledger sets these, and only while it has a seat do they mean anything.
    seat: int | None = None
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    num_published_blocks: int = 0
    num_announced_blocks: int = 0  # those that the runners know of
    num_planned: int = 0  # positions that were cached, or are in a plan
    num_seated_tokens: int = 0  # past these it decodes

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_decoding(self) -> bool:
        return self.num_planned >= self.num_seated_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.num_generated

    @property
    def lacks_mask(self) -> bool:
        return self.request.constrained and not (self.mask and self.mask.covers(self.num_generated))

    @property
    def wants_more(self) -> bool:
        # A request for no tokens still needs the step that would have sampled one.
        return self.num_generated + self.num_pending < max(1, self.request.sampling.max_tokens)

    def finish_reason(self) -> Literal["stop", "length"] | None:
        if self.tokens[-1] in self.request.sampling.stop_token_ids:
            return "stop"
        return "length" if self.num_generated == self.request.sampling.max_tokens else None

    def banned_tokens(self) -> list[int]:
        sampling = self.request.sampling
        banned = [
            word[-1]
            for word in sampling.bad_words
            if len(word) <= self.num_generated + 1
            and self.tokens[len(self.tokens) - len(word) + 1 :] == word[:-1]
        ]
        if self.num_generated < sampling.min_tokens:
            banned += sampling.stop_token_ids
        return banned
