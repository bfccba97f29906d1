"""Admission and the journal, kept in step with the group. HTTP and `LLM` are two faces on this."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from oarlock.config.engine import EngineConfig
from oarlock.config.recovery import RecoveryConfig
from oarlock.config.server import ServerConfig
from oarlock.group.link import Link
from oarlock.messages.launch import Capacity, GroupState
from oarlock.server.admission.admission import Admission
from oarlock.server.admission.order import Order
from oarlock.server.grammar.masks import Grammars
from oarlock.server.journal.job import Job
from oarlock.server.journal.journal import Journal
from oarlock.server.metrics import Metrics
from oarlock.server.text.tokenizer import Tokenizer


class Model:
    """All that exists once the ranks have settled on a capacity."""

    def __init__(
        self, frontend: "Frontend", checkpoint: str, tokenizer: Tokenizer, capacity: Capacity
    ) -> None:
        engine, config = frontend.engine, frontend.config
        cache_settings: dict[str, object] = {
            "block_size": engine.block_size,
            "cache_dtype": capacity.dtype,
            "enable_prefix_caching": engine.enable_prefix_caching,
            "gpu_memory_utilization": engine.gpu_memory_utilization,
        }
        self.tokenizer = tokenizer
        self.admission = Admission(config, checkpoint, tokenizer, capacity)
        self.metrics = Metrics(frontend.names[0], capacity.max_model_len, capacity.num_blocks, cache_settings)
        self.journal = Journal(
            config,
            self.metrics,
            frontend.link.connect_core,
            frontend.recovery.recovery_timeout,
            engine.max_num_seqs,
        )
        # A file in memory cannot be left behind.
        self._tokenizer_fd = os.memfd_create("tokenizer.json")
        path = f"/proc/{os.getpid()}/fd/{self._tokenizer_fd}"
        Path(path).write_bytes(tokenizer.source.pipeline.encode())
        self._grammars = Grammars(path, capacity.vocab_size, self.admission.sampling.end_token_ids)

    @contextlib.asynccontextmanager
    async def run(self, order: Order, arrived_at: float, streams: bool) -> AsyncIterator[Job]:
        """Whatever ends the block, the job then holds nothing, here or on the ranks."""
        job = Job(order, self.tokenizer, arrived_at, streams)
        self.journal.reserve(job)
        try:
            if order.constraint:
                job.grammar = await self._grammars.compile(order.constraint)
            self.journal.start(job)
            yield job
            if not job.num_open:
                self.metrics.longest_answer.observe(max(len(choice.generated) for choice in job.choices))
        finally:
            self.journal.release(job)
            if job.grammar:
                job.grammar.close()

    def close(self) -> None:
        self.journal.shut("The server has stopped.")
        self.admission.close()
        self._grammars.close()
        os.close(self._tokenizer_fd)


class Frontend:
    def __init__(
        self, engine: EngineConfig, config: ServerConfig, recovery: RecoveryConfig, link: Link
    ) -> None:
        self.engine = engine
        self.config = config
        self.recovery = recovery
        self.link = link
        self.names = config.served_model_name or [engine.model]
        self.state = GroupState(epoch=0, phase="Starting")
        self.model: Model | None = None
        self._tokenizer: Tokenizer | None = None

    async def follow(self, on_state: Callable[[GroupState], None]) -> None:
        """Returns when the supervisor ends. Raises StartError if the model cannot be served."""
        async for state in self.link.states():
            self.state = state
            if state.tokenizer and not self._tokenizer:  # while the ranks load their weights
                self._tokenizer = await asyncio.to_thread(Tokenizer.load, state.tokenizer)
            if not self.model and self._tokenizer and state.checkpoint and state.capacity:
                self.model = Model(self, state.checkpoint, self._tokenizer, state.capacity)
                self.link.report_ready()
            if self.model:
                self.model.journal.follow(state)
            on_state(state)

    def close(self) -> None:
        if self.model:
            self.model.close()
