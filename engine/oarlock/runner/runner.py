"""Runs plans in order. Only `collect` waits for a GPU, so the next plan is made while this one runs."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from oarlock.comm.collectives import Collectives
from oarlock.config.engine import EngineConfig
from oarlock.messages.launch import Capacity
from oarlock.messages.requests import Logprobs
from oarlock.messages.steps import Chunk, SamplePlan, StepPlan, StepResult
from oarlock.models.interface import Model
from oarlock.runner.inputs import Inputs
from oarlock.runner.logprobs import Scores
from oarlock.runner.sampler import Sampler
from oarlock.runner.transfer import download, give_back, take_borrowed, upload
from oarlock_kernels.ops import Batch

SCORED_ROWS = 128  # a prompt's logits are made this many rows at a time, to bound their memory


@dataclass
class Submitted:
    seats: list[int] = field(default_factory=list)
    tokens: Tensor | None = None
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)
    done: torch.cuda.Event | None = None  # a blocking one sleeps, where the default spins
    buffers: list[Tensor] = field(default_factory=list)

    def note_end(self) -> None:
        if self.done:
            self.done.record()
            self.buffers += take_borrowed()


class Runner:
    def __init__(self, model: Model, comm: Collectives, config: EngineConfig, capacity: Capacity) -> None:
        self._model = model
        self._comm = comm
        self._kernels = comm.kernels
        self._device = comm.kernels.device
        on_gpu = self._device.type == "cuda"
        self.token_budget = config.max_num_batched_tokens or (8192 if on_gpu else 512)
        self.max_decodes = min(config.max_num_seqs, self.token_budget)
        self._records = model.recordable and comm.recordable and not config.enforce_eager
        self._recordings: dict[int, tuple[Tensor, Batch, Callable[[], Tensor]]] = {}
        self._in_flight: deque[Submitted] = deque()
        model.allocate_cache(capacity.num_blocks + 1, config.block_size, config.max_num_seqs + 1)
        self._inputs = Inputs(
            model,
            self._device,
            num_seats=config.max_num_seqs,
            num_blocks=capacity.num_blocks,
            block_size=config.block_size,
            max_model_len=capacity.max_model_len,
            max_tokens=max(self.token_budget, self._kernels.recorded_size(self.max_decodes)),
        )
        self._sampler = (
            None if comm.rank else Sampler(self._kernels, config.max_num_seqs, capacity.vocab_size)
        )

    @property
    def num_in_flight(self) -> int:
        return len(self._in_flight)

    def submit(self, plan: StepPlan) -> None:
        for seat in plan.released:
            del self._inputs.seats[seat]
            if self._sampler:
                del self._sampler.rules[seat]
        for seat, request in plan.seated.items():
            self._inputs.seat(seat, request)
            if self._sampler:
                self._sampler.seat(seat, request)
        step = Submitted(done=torch.cuda.Event(blocking=True) if self._device.type == "cuda" else None)
        self._in_flight.append(step)
        if plan.chunks:
            num_decodes = self._inputs.count_decodes(plan.chunks)
            if self._records and num_decodes == len(plan.chunks):
                logits: Tensor | None = self._replay(plan.chunks)
            else:
                logits = self._forward(plan.chunks, num_decodes, step)
            if self._sampler and logits is not None:
                self._sampler.offer([chunk.seat for chunk in plan.chunks if chunk.samples], logits)
        step.note_end()

    def sample(self, plan: SamplePlan) -> None:
        """Follows each `submit` on rank 0. The other ranks learn a token in the step that reads it."""
        if not self._sampler:
            return
        step = self._in_flight[-1]
        step.seats = [chunk.seat for chunk in plan.chunks]
        if (logits := self._sampler.take(step.seats)) is not None:
            tokens, step.scores = self._sampler.sample(logits, plan)
            step.tokens = download(tokens)
            self._inputs.last_tokens.index_copy_(0, upload(step.seats, np.int64, self._device), tokens)
        step.note_end()

    def is_done(self) -> bool:
        """Whether the device has finished all that the oldest step has asked of it so far."""
        done = self._in_flight[0].done
        return done is None or done.query()

    def collect(self) -> StepResult:
        """Waits for the oldest step. Only rank 0's result has anything in it."""
        step = self._in_flight.popleft()
        if step.done:
            step.done.synchronize()
        tokens = [] if step.tokens is None else step.tokens.tolist()
        logprobs: dict[int, Logprobs] = {}
        for seats, scores in step.scores:
            logprobs.update(zip(seats, scores.read(), strict=True))
        prompt_logprobs: dict[int, list[Logprobs]] = {}
        for seat, scores in step.prompt_scores:
            prompt_logprobs.setdefault(seat, []).extend(scores.read())
        give_back(step.buffers)
        return StepResult(dict(zip(step.seats, tokens, strict=True)), logprobs, prompt_logprobs)

    def record_all(self) -> None:
        """Makes now, largest first, the recordings that are otherwise made when first needed."""
        for num_decodes in range(self.max_decodes if self._records else 0, 0, -1):
            self._recording(num_decodes)
            self._kernels.mark()

    def _recording(self, num_decodes: int) -> tuple[Tensor, Batch, Callable[[], Tensor]]:
        size, model = self._kernels.recorded_size(num_decodes), self._model
        if size not in self._recordings:
            token_ids, batch = self._inputs.views(size, size, num_decodes=size, max_query_len=1)

            def decode() -> Tensor:
                self._comm.broadcast(token_ids)
                return model.logits(model.forward(model.embed(token_ids), batch))

            self._recordings[size] = token_ids, batch, self._kernels.record(decode)
        return self._recordings[size]

    def _replay(self, chunks: list[Chunk]) -> Tensor:
        token_ids, batch, replay = self._recording(len(chunks))
        self._inputs.fill(chunks, len(chunks), token_ids, batch)
        logits = replay()
        return logits if logits.shape[0] == len(chunks) else logits[: len(chunks)]

    def _forward(self, chunks: list[Chunk], num_decodes: int, step: Submitted) -> Tensor | None:
        lengths = [chunk.length for chunk in chunks]
        token_ids, batch = self._inputs.views(sum(lengths), len(chunks), num_decodes, max(lengths))
        self._inputs.fill(chunks, num_decodes, token_ids, batch)
        self._comm.broadcast(token_ids)
        hidden = self._model.embed(token_ids)
        self._inputs.splice_spans(chunks[num_decodes:], hidden[num_decodes:])
        forward = partial(self._model.forward, hidden, batch)
        hidden = self._kernels.run(forward) if self._records else forward()
        last_rows = []
        for chunk, end in zip(chunks, accumulate(lengths), strict=True):
            self._score_prompt(chunk, hidden, end - chunk.length, step)
            if chunk.samples:
                last_rows.append(end - 1)
        if not last_rows:
            return None
        return self._model.logits(hidden.index_select(0, upload(last_rows, np.int64, self._device)))

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, first_row: int, step: Submitted) -> None:
        request = self._inputs.seats[chunk.seat].request
        if request.sampling.prompt_logprobs is None or request.generated:
            return
        next_tokens = request.prompt[chunk.start + 1 : chunk.start + 1 + chunk.length]
        for offset in range(0, len(next_tokens), SCORED_ROWS):
            targets = upload(next_tokens[offset : offset + SCORED_ROWS], np.int64, self._device)
            logits = self._model.logits(hidden.narrow(0, first_row + offset, len(targets)))
            if self._sampler:
                step.prompt_scores.append(
                    (chunk.seat, Scores(logits, targets, request.sampling.prompt_logprobs))
                )
