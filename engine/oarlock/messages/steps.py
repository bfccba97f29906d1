"""Between the scheduler and the runners.

A running request has a seat: a row in each runner's tables, and its slot of recurrent state. A plan carries
only what changed. It never holds a sampled token, which rank 0 keeps by seat, so it can be made before
the step ahead of it ends. Sampling is planned apart, once the forward pass is under way, so that grammars
compute their masks meanwhile.
"""

from msgspec import Struct

from oarlock.messages.requests import Logprobs, Request


class Chunk(Struct, frozen=True, array_like=True):
    """Consecutive positions of one request."""

    seat: int
    start: int
    length: int
    new_blocks: list[int]  # to append to the seat's block table
    samples: bool  # it reaches the last known token


class StepPlan(Struct, frozen=True, array_like=True):
    step: int
    released: list[int]  # seats to clear, before any is taken
    seated: dict[int, Request]  # with all that each has generated so far
    chunks: list[Chunk]  # empty when the step only releases, or samples for an earlier one


class SamplePlan(Struct, frozen=True):
    """For rank 0 alone. It keeps the logits of a chunk that is left out, until a later plan names it."""

    chunks: list[Chunk]
    masks: dict[int, bytes] = {}  # by seat
    banned: dict[int, list[int]] = {}  # by seat: tokens that this step may not sample


class StepResult(Struct, frozen=True):
    """All by seat."""

    tokens: dict[int, int]  # -1: no token was possible
    logprobs: dict[int, Logprobs] = {}
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # for the tokens that follow the chunk's positions
