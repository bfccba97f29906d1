"""Spends a token budget on what each request has yet to compute: decodes, then prefills, then newcomers."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from msgspec.structs import replace

from oarlock.messages.requests import Load, Mask, Output, Outputs, Request
from oarlock.messages.steps import Chunk, SamplePlan, StepPlan, StepResult
from oarlock.scheduler.ledger import Ledger
from oarlock.scheduler.sequence import Sequence

by_order = attrgetter("order")


@dataclass
class Step:
    """A plan in the making or in flight, with whom its chunks belong to."""

    plan: StepPlan
    sequences: list[Sequence] = field(default_factory=list)
    sampled: dict[Sequence, Chunk] = field(default_factory=dict)
    started: dict[int, int] = field(default_factory=dict)
    num_tokens: int = 0
    num_preemptions: int = 0
    suspect: Sequence | None = None  # it has this step to itself, with no other in flight


class Scheduler:
    def __init__(self, ledger: Ledger, token_budget: int, by_priority: bool = False) -> None:
        self._ledger = ledger
        self._token_budget = token_budget
        self._by_priority = by_priority
        self._arrivals = count()
        self._sequences: dict[int, Sequence] = {}
        self._waiting: list[Sequence] = []  # both in order
        self._running: list[Sequence] = []
        self._in_flight: deque[Step] = deque()
        self._unsampled: dict[Sequence, Chunk] = {}  # past a step, only for want of a mask
        self._next = _empty_step(1)
        self.in_hand: Sequence | None = None  # whom to suspect if adding or planning raises

    def add(self, request: Request) -> None:
        order = (request.priority if self._by_priority else 0, next(self._arrivals))
        sequence = Sequence(request, order, request.prompt + request.generated, request.alone)
        self._sequences[request.id] = self.in_hand = sequence
        insort(self._waiting, sequence, key=by_order)
        self.in_hand = None

    def set_mask(self, mask: Mask) -> None:
        """A repeated mask may force fewer tokens, and the API process relies on the one that went further."""
        sequence = self._sequences.get(mask.request_id)
        if sequence and not (sequence.mask and sequence.mask.reach > mask.reach):
            sequence.mask = mask

    def finish(self, request_id: int) -> None:
        """The one way out. It frees all that the request holds, whether or not another step ever runs."""
        if not (sequence := self._sequences.pop(request_id, None)):
            return
        if sequence.seat is None:
            _remove(self._waiting, sequence)
        else:
            self._unseat(sequence)
        if not self._sequences:
            self.check()

    def schedule(self) -> StepPlan | None:
        """The next plan, if there is one to make now. `plan_sampling` and `update` follow for each."""
        if self._in_flight and self._in_flight[-1].suspect:
            return None
        step, suspect = self._next, self._suspect()
        if not suspect:
            self._plan_running()
            self._plan_waiting()
        elif not self._in_flight:
            step.suspect = suspect
            if suspect not in self._unsampled and (not suspect.is_decoding or self._make_room(suspect)):
                self._plan_chunk(suspect)
        self.in_hand = None
        if not (step.plan.chunks or step.plan.released or self._can_sample(step)):
            return None
        self._in_flight.append(step)
        self._next = _empty_step(step.plan.step + 1)
        return step.plan

    def expects_masks(self) -> bool:
        """Whether a request of the last plan would be left out if its sampling were planned now."""
        return any(s.lacks_mask and s in self._unsampled for s in self._in_flight[-1].sequences)

    def plan_sampling(self) -> SamplePlan:
        """For the last plan. All before it have been through `update`, so each request's tokens are known."""
        [step], plan = self._in_flight, SamplePlan([], {}, {})
        for sequence in self._can_sample(step):
            self.in_hand = sequence
            chunk = step.sampled[sequence] = self._unsampled.pop(sequence)
            plan.chunks.append(chunk)
            if sequence.mask:
                plan.masks[chunk.seat] = sequence.mask.bits_at(sequence.num_generated)
            if banned := sequence.banned_tokens():
                plan.banned[chunk.seat] = banned
        self.in_hand = None
        return plan

    def update(self, result: StepResult) -> Outputs:
        step = self._in_flight.popleft()
        for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True):
            sequence.num_chunks_in_flight -= 1
            if chunk.seat in result.prompt_logprobs:
                sequence.prompt_logprobs += result.prompt_logprobs[chunk.seat]
        outputs = [
            self._take_token(sequence, result, chunk.seat)
            for sequence, chunk in step.sampled.items()
            if self._sequences.get(sequence.request.id) is sequence
        ]
        return Outputs(outputs, self.load(step.num_preemptions, step.num_tokens), step.started)

    def load(self, num_preemptions: int = 0, num_step_tokens: int = 0) -> Load:
        num_used = self._ledger.num_used_blocks
        return Load(len(self._running), len(self._waiting), num_used, num_preemptions, num_step_tokens)

    def requests_in_flight(self) -> list[tuple[int, int]]:
        """Whom to suspect if a rank fails now: each one's id, and how many tokens it has generated."""
        sequences = {s: None for step in self._in_flight for s in (*step.sequences, *step.sampled)}
        return [(sequence.request.id, sequence.num_generated) for sequence in sequences]

    def check(self) -> None:
        self._ledger.check(self._running)

    def _suspect(self) -> Sequence | None:
        if self._waiting and self._waiting[0].alone:
            self._seat_first()
        return next((s for s in self._running if s.alone and self._can_go_on(s)), None)

    def _can_go_on(self, sequence: Sequence) -> bool:
        return not sequence.lacks_mask if sequence in self._unsampled else sequence.wants_more

    def _can_sample(self, step: Step) -> list[Sequence]:
        ready = [s for s in self._unsampled if not s.lacks_mask]
        return [s for s in ready if s is step.suspect] if step.suspect else [s for s in ready if not s.alone]

    def _plan_running(self) -> None:
        prefills = []
        for sequence in list(self._running):
            if sequence.seat is None:  # preempted, as are all after it
                break
            if sequence in self._unsampled or not sequence.wants_more:
                continue
            if not sequence.is_decoding:
                prefills.append(sequence)
            elif self._next.num_tokens < self._token_budget and self._make_room(sequence):
                self._plan_chunk(sequence)
        for sequence in prefills:
            if sequence.seat is not None and self._next.num_tokens < self._token_budget:
                self._plan_chunk(sequence)

    def _plan_waiting(self) -> None:
        while self._waiting and self._next.num_tokens < self._token_budget:
            sequence = self._waiting[0]
            if sequence.alone or not self._seat_first():
                return
            self._plan_chunk(sequence)

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts from the back, which no chunk of this step has reached, up to the sequence itself."""
        while not self._ledger.grow(sequence):
            victim = self._running[-1]
            self._unseat(victim)
            insort(self._waiting, victim, key=by_order)
            self._next.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _seat_first(self) -> bool:
        sequence = self.in_hand = self._waiting[0]
        if sequence.num_chunks_in_flight or sequence.num_pending or not self._ledger.seat(sequence):
            return False
        insort(self._running, self._waiting.pop(0), key=by_order)
        sequence.prompt_logprobs = []
        return True

    def _announce(self, sequence: Sequence, seat: int) -> None:
        """Runners meet a request with its first chunk, so it cannot fail a step that it is not blamed for."""
        request = sequence.request
        self._next.plan.seated[seat] = replace(request, generated=sequence.tokens[len(request.prompt) :])
        if not sequence.has_started:
            sequence.has_started = True
            self._next.started[request.id] = min(sequence.num_planned, len(request.prompt))

    def _unseat(self, sequence: Sequence) -> None:
        assert sequence.seat is not None
        if sequence.num_announced_blocks:
            self._next.plan.released.append(sequence.seat)
        if self._unsampled.pop(sequence, None):
            sequence.num_pending -= 1
        _remove(self._running, sequence)
        self._ledger.release(sequence)

    def _plan_chunk(self, sequence: Sequence) -> None:
        self.in_hand = sequence
        step, seat, start = self._next, sequence.seat, sequence.num_planned
        assert seat is not None
        if not sequence.num_announced_blocks:
            self._announce(sequence, seat)
        num_left = max(1, sequence.num_seated_tokens - start)
        length = min(num_left, self._token_budget - step.num_tokens)
        new_blocks = sequence.blocks[sequence.num_announced_blocks :]
        step.plan.chunks.append(chunk := Chunk(seat, start, length, new_blocks, samples=length == num_left))
        step.sequences.append(sequence)
        step.num_tokens += length
        sequence.num_announced_blocks = len(sequence.blocks)
        sequence.num_planned += length
        sequence.num_chunks_in_flight += 1
        if start < sequence.num_seated_tokens:
            self._ledger.publish(sequence)
        if chunk.samples:
            self._unsampled[sequence] = chunk
            sequence.num_pending += 1

    def _take_token(self, sequence: Sequence, result: StepResult, seat: int) -> Output:
        request, token = sequence.request, result.tokens[seat]
        prompt_logprobs = sequence.prompt_logprobs if sequence.scores_prompt else None
        sequence.num_pending -= 1
        sequence.alone &= sequence.num_generated == len(request.generated)  # it has yet to pass a decode
        if not request.sampling.max_tokens:
            output = Output(request.id, None, "length", None, prompt_logprobs)
        elif token < 0:
            output = Output(request.id, None, "error")
        else:
            sequence.tokens.append(token)
            if sequence.seat is not None:
                self._ledger.publish(sequence)
            output = Output(
                request.id, token, sequence.finish_reason(), result.logprobs.get(seat), prompt_logprobs
            )
        if output.finish:
            self.finish(request.id)
        return output


def _empty_step(number: int) -> Step:
    return Step(StepPlan(number, [], {}, []))


def _remove(queue: list[Sequence], sequence: Sequence) -> None:
    del queue[bisect_left(queue, sequence.order, key=by_order)]
