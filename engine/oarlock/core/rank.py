"""A rank's life: meet the others, load a shard, size the cache, run a step, then serve."""

import gc
import logging
from collections.abc import Callable
from typing import NoReturn

import torch
import zmq

from oarlock.comm.connect import connect
from oarlock.comm.peers import Peers
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.core.channel import PlanReceiver, PlanSender
from oarlock.core.devices import claim_device, kernels_class, new_kernels
from oarlock.core.loops import Leader, follow
from oarlock.group import sockets
from oarlock.group.record import RankRecord
from oarlock.messages.launch import Capacity, RankLaunch, RankReady
from oarlock.models.load import load_model
from oarlock.models.spec import ModelSpec, read_spec
from oarlock.runner.runner import Runner
from oarlock.runner.sizing import affordable_blocks, fit_context
from oarlock.runner.warm_up import run_largest_step, run_small_steps, warm_up
from oarlock.scheduler.ledger import Ledger
from oarlock.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


def preload(config: EngineConfig) -> None:
    """For the fork server: what is imported here, no rank imports again. It starts no thread and no CUDA."""
    kernels_class(config).preload()


@torch.no_grad()
def run_rank(launch: RankLaunch, record: RankRecord, report_ready: Callable[[RankReady], None]) -> NoReturn:
    config = launch.config
    spec = read_spec(launch.checkpoint, config)
    channel = PlanReceiver(launch) if launch.rank else PlanSender(launch)
    try:
        runner, ready = _start(launch, spec, channel.peers, record)
    except torch.OutOfMemoryError as error:
        if launch.capacity:  # it fitted before, so the memory may yet come back
            raise
        raise StartError(
            f"Rank {launch.rank} ran out of GPU memory while starting: use more ranks or a smaller "
            "--max-num-batched-tokens, --max-num-seqs or --kv-cache-memory-bytes, or free the GPU of other "
            "programs."
        ) from error
    gc.freeze()  # so that no collection in a step walks what start-up made
    if isinstance(channel, PlanReceiver):
        report_ready(ready)
        follow(runner, channel, record)
    # A block says nothing of the recurrent state that its tokens left, so it cannot stand for them.
    caches_prefixes = config.enable_prefix_caching and not spec.recurrent
    ledger = Ledger(ready.capacity.num_blocks, config.block_size, config.max_num_seqs, caches_prefixes)
    scheduler = Scheduler(ledger, runner.token_budget, by_priority=config.scheduling_policy == "priority")
    api = sockets.bind(zmq.PAIR, launch.core_address, launch.secret)
    report_ready(ready)
    Leader(scheduler, runner, channel, api, record).run()


def _start(launch: RankLaunch, spec: ModelSpec, peers: Peers, record: RankRecord) -> tuple[Runner, RankReady]:
    config = launch.config
    device, num_sharing = claim_device(config, launch.rank)
    kernels = new_kernels(config, device, spec.dtype, torch.frombuffer(record.marks, dtype=torch.int64))
    comm = connect(kernels, peers, config)
    model = load_model(spec, launch.checkpoint, config, comm, launch.shard_path, record.advance)
    capacity = launch.capacity
    if capacity is None:
        wanted = _wanted_capacity(spec)
        peers.exchange("loaded", "")  # free memory is measured once every shard is in it
        num_blocks = affordable_blocks(model, comm, config, wanted, num_sharing)
        capacity = fit_context(config, wanted, min(map(int, peers.exchange("blocks", str(num_blocks)))))
    runner = Runner(model, comm, config, capacity)
    warm_up(runner, capacity.max_model_len)
    if device.type == "cuda":
        run_small_steps(runner, capacity.max_model_len, config.block_size)
    if launch.capacity is None:
        if device.type == "cuda":  # after a failure the streams resume first
            runner.record_all()
            run_largest_step(runner, capacity.max_model_len, config.block_size)  # a pool's size may be given
        logger.info(
            "Rank %d runs on %s with %d threads; its KV cache holds %d tokens, and the context limit is %d.",
            launch.rank,
            device,
            kernels.num_threads,
            capacity.num_blocks * config.block_size,
            capacity.max_model_len,
        )
    return runner, RankReady(capacity=capacity, device=str(device), transport=comm.transport)


def _wanted_capacity(spec: ModelSpec) -> Capacity:
    return Capacity(
        max_model_len=spec.max_model_len,
        num_blocks=0,
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        dtype=str(spec.dtype).removeprefix("torch."),
        takes_images=spec.takes_images,
    )
