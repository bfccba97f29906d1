"""Sends requests to rank 0, hands its tokens to their jobs, and sends everything again after a recovery.

A choice leaves through `_end` and nowhere else, so no exit path can forget its place in a limit.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from oarlock.config.server import ServerConfig
from oarlock.group.sockets import Socket
from oarlock.messages.launch import GroupState
from oarlock.messages.requests import Abort, Load, Mask, Output, Outputs
from oarlock.server.errors import ApiError, BadRequest, TooLarge, Unavailable
from oarlock.server.journal.core_socket import CoreSocket
from oarlock.server.journal.job import NUMBER_BYTES, Choice, Job, Piece, order_bytes
from oarlock.server.metrics import Metrics

logger = logging.getLogger(__name__)

ADMITTED_SHARE = 0.75  # of the journal's bytes; the rest is room for open requests to grow


class Journal:
    def __init__(
        self,
        config: ServerConfig,
        metrics: Metrics,
        connect: Callable[[GroupState], Socket],
        recovery_timeout_s: float,
        num_seats: int,
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._connect = connect
        self._recovery_timeout_s = recovery_timeout_s
        self._num_seats = num_seats
        self._jobs: set[Job] = set()
        self._choices: dict[int, Choice] = {}  # the unfinished ones, oldest first
        self._num_bytes = 0
        self._num_queued_tokens = 0
        self._load = Load()
        self._core: CoreSocket | None = None
        self._epoch = -1
        self._lost_at: float | None = None
        self._patience: asyncio.TimerHandle | None = None
        self._refusal: str | None = None

    @property
    def can_generate(self) -> bool:
        return self._core is not None

    def follow(self, state: GroupState) -> None:
        for request_id in state.condemned:
            if choice := self._choices.get(request_id):
                self.fail(choice.job, ApiError("This request made the model's ranks fail, even when alone."))
        if state.phase == "Failed":
            self.shut(f"The group has failed: {state.message}")
            return
        if self._core and (state.core_address is None or state.epoch != self._epoch):
            self._disconnect()
            self._lost_at = time.monotonic()
        self._epoch = state.epoch
        if state.core_address and not self._core:
            self._resume(state)
        elif not (self._core or self._patience or self._refusal):
            cause = f"The group has not recovered within {self._recovery_timeout_s:g} s."
            self._patience = asyncio.get_running_loop().call_later(self._recovery_timeout_s, self.shut, cause)

    def shut(self, cause: str) -> None:
        """Fails every open request, and each new one until ranks are back."""
        self._disconnect()
        self._refusal = cause
        for job in list(self._jobs):
            self.fail(job, Unavailable(cause))

    def reserve(self, job: Job) -> None:
        """Takes the job's room or refuses it. `release` gives the room back."""
        config, num_bytes = self._config, order_bytes(job.order)
        max_bytes = int(ADMITTED_SHARE * config.max_journal_bytes)
        if self._refusal:
            raise Unavailable(self._refusal)
        if num_bytes > max_bytes:
            raise TooLarge(f"This request needs {num_bytes} bytes; --max-journal-bytes admits {max_bytes}.")
        if job.num_open > config.max_num_queued_reqs:
            raise BadRequest(
                f"This request has {job.num_open} choices; "
                f"--max-num-queued-reqs is {config.max_num_queued_reqs}.",
                "n",
            )
        num_tokens = sum(len(request.prompt) for request in job.order.requests)
        if self._num_bytes + num_bytes > max_bytes:
            raise Unavailable("The server is full: open requests have reached --max-journal-bytes.")
        if len(self._choices) + job.num_open > config.max_num_queued_reqs:
            raise Unavailable("The server is full: open requests have reached --max-num-queued-reqs.")
        max_tokens = config.max_num_queued_tokens
        if max_tokens and self._num_queued_tokens and self._num_queued_tokens + num_tokens > max_tokens:
            raise Unavailable("The server is full: waiting prompts have reached --max-num-queued-tokens.")
        self._jobs.add(job)
        self._choices.update((choice.request.id, choice) for choice in job.choices)
        self._num_queued_tokens += num_tokens
        self._count(job, num_bytes)
        self._metrics.n.observe(job.order.n)

    def start(self, job: Job) -> None:
        """Once its grammar is compiled. A job that cannot run all at once leaves seats for others."""
        fits = len(job.choices) <= self._num_seats
        self._start_choices(job, len(job.choices) if fits else max(1, self._num_seats // 2))

    async def take(self, job: Job) -> list[Piece]:
        if job in self._jobs:  # the reader has now written all that it took before
            self._count(job, -job.num_taken * job.piece_bytes)
        return await job.take()

    def fail(self, job: Job, error: ApiError) -> None:
        if self._abort(job, "error"):
            job.fail(error)

    def release(self, job: Job) -> None:
        self._abort(job, "abort")
        self._count(job, -job.num_bytes)
        self._jobs.discard(job)

    def update_gauges(self) -> None:
        self._metrics.set_load(self._load, len(self._choices))
        self._metrics.ready.set(int(self.can_generate))
        self._metrics.epoch.set(self._epoch)
        self._metrics.journal_bytes.set(self._num_bytes)

    def _disconnect(self) -> None:
        if self._patience:
            self._patience.cancel()
        if self._core:
            self._core.close()
        self._core, self._patience, self._load = None, None, Load()

    def _resume(self, state: GroupState) -> None:
        self._disconnect()
        self._core = CoreSocket(self._connect(state), self._receive)
        self._refusal = None
        choices = [choice for choice in self._choices.values() if choice.index < choice.job.num_started]
        self._submit(choices, set(state.alone))
        if self._lost_at is not None:
            self._metrics.recoveries.add(1)
            self._metrics.recovery_time.observe(time.monotonic() - self._lost_at)
            self._metrics.resubmitted.add(len(choices))
            logger.info("Resubmitted %d open requests in epoch %d", len(choices), state.epoch)

    def _start_choices(self, job: Job, count: int) -> None:
        choices = job.choices[job.num_started : job.num_started + count]
        job.num_started += len(choices)
        self._submit([choice for choice in choices if choice.request.id in self._choices], set())

    def _submit(self, choices: list[Choice], alone: set[int]) -> None:
        if self._core and choices:
            self._core.send([choice.resumed(choice.request.id in alone) for choice in choices])
            for choice in choices:
                self._ask_for_mask(choice)

    def _ask_for_mask(self, choice: Choice) -> None:
        job = choice.job
        if job.grammar:
            job.grammar.follow(
                choice.request.id, choice.generated, self._send_mask, lambda e: self.fail(job, e)
            )

    def _send_mask(self, mask: Mask) -> None:
        if self._core:
            self._core.send_mask(mask)

    def _receive(self, step: Outputs) -> None:
        now, metrics, self._load = time.monotonic(), self._metrics, step.load
        metrics.preemptions.add(step.load.num_preemptions)
        if step.load.num_step_tokens:
            metrics.step_tokens.observe(step.load.num_step_tokens)
        for request_id, num_cached in step.started.items():
            if (choice := self._choices.get(request_id)) and not choice.started_at:
                choice.started_at, choice.num_cached_tokens = step.started_at, num_cached
                metrics.cache_queries.add(len(choice.request.prompt))
                metrics.cache_hits.add(num_cached)
        for output in step.outputs:
            if choice := self._choices.get(output.request_id):
                try:
                    self._advance(choice, output, now)
                except Exception:  # the other requests of this step must still get their tokens
                    logger.exception("Failed to process a token")
                    self.fail(choice.job, ApiError("The server failed to process a token."))
        if self._num_bytes > self._config.max_journal_bytes:
            self._evict_largest()

    def _advance(self, choice: Choice, output: Output, now: float) -> None:
        job, metrics = choice.job, self._metrics
        if output.finish == "error":
            self.fail(job, BadRequest("No token is left that meets all of this request's constraints."))
            return
        piece = choice.advance(output)
        grammar = None if piece.finish_reason else job.grammar
        if grammar and not grammar.has_covered(output.request_id, len(choice.generated)):
            self._ask_for_mask(choice)  # before the reader wakes, so that it is there for the next step
        job.add(piece)
        self._count(job, job.piece_bytes + NUMBER_BYTES)
        if choice.first_token_at:
            metrics.inter_token.observe(now - choice.last_token_at)
        else:
            choice.first_token_at = now
            self._num_queued_tokens -= len(choice.request.prompt)
            metrics.first_token.observe(now - job.arrived_at)
            metrics.prompt_tokens.add(len(choice.request.prompt))
        choice.last_token_at = now
        metrics.generation_tokens.add(output.token is not None)
        if piece.finish_reason:
            self._end(choice, piece.finish_reason)
            _observe_finished(metrics, choice)
            if not output.finish and self._core:  # a stop string, of which the ranks know nothing
                self._core.send([Abort(output.request_id)])
            self._start_choices(job, 1)

    def _abort(self, job: Job, reason: str) -> bool:
        choices = [choice for choice in job.choices if choice.request.id in self._choices]
        for choice in choices:
            self._end(choice, reason)
        if choices and self._core:
            self._core.send([Abort(choice.request.id) for choice in choices])
        return bool(choices)

    def _end(self, choice: Choice, reason: str) -> None:
        del self._choices[choice.request.id]
        if not choice.first_token_at:
            self._num_queued_tokens -= len(choice.request.prompt)
        job = choice.job
        if job.grammar and (not job.num_open or not choice.finish_reason):
            job.grammar.close()  # helpers are few, and the client may be slow to read its answer
        self._metrics.finished.add(1, reason)

    def _count(self, job: Job, num_bytes: int) -> None:
        job.num_bytes += num_bytes
        self._num_bytes += num_bytes

    def _evict_largest(self) -> None:
        job = max(self._jobs, key=lambda job: job.num_bytes)
        self._abort(job, "error")
        self._jobs.remove(job)
        job.discard_pieces()
        job.fail(Unavailable("This request held the most memory when --max-journal-bytes was reached."))
        self._count(job, -job.num_bytes)


def _observe_finished(metrics: Metrics, choice: Choice) -> None:
    arrived, first, last = choice.job.arrived_at, choice.first_token_at, choice.last_token_at
    started = choice.started_at or first
    metrics.end_to_end.observe(last - arrived)
    metrics.queue_time.observe(started - arrived)
    metrics.inference_time.observe(last - started)
    metrics.prefill_time.observe(first - started)
    metrics.decode_time.observe(last - first)
    metrics.per_token.observe((last - first) / max(1, len(choice.generated) - 1))
    metrics.prompt_length.observe(len(choice.request.prompt))
    metrics.answer_length.observe(len(choice.generated))
    metrics.max_tokens.observe(choice.request.sampling.max_tokens)
