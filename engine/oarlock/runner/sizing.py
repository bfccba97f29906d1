"""Sizes the KV pool, and fits the context limit to it, so that whatever is admitted can run."""

import torch
from msgspec.structs import replace

from oarlock.comm.collectives import Collectives
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.host import free_memory_bytes
from oarlock.messages.launch import Capacity
from oarlock.models.interface import Model
from oarlock.runner.runner import Runner
from oarlock.runner.warm_up import run_largest_step

GIB = 1 << 30
CPU_POOL_BYTES = 4 * GIB  # the prefix cache fills any pool in time, so a CPU's does not take all it could
GPU_OUTSIDE_TORCH_BYTES = GIB  # the CUDA context, loaded kernels and NCCL's buffers


def affordable_blocks(
    model: Model, comm: Collectives, config: EngineConfig, wanted: Capacity, num_sharing: int
) -> int:
    """How many blocks this rank has room for. `num_sharing` ranks draw on its memory."""
    if config.num_gpu_blocks_override:
        return config.num_gpu_blocks_override
    block_bytes, seat_bytes = model.cache_bytes(config.block_size)
    context_blocks = -(-wanted.max_model_len // config.block_size)
    if config.kv_cache_memory_bytes:
        pool_bytes = config.kv_cache_memory_bytes
    elif comm.kernels.device.type == "cuda":
        pool_bytes = _gpu_pool_bytes(model, comm, config, wanted, num_sharing)
    else:
        room = free_memory_bytes() // 2 // num_sharing - seat_bytes * config.max_num_seqs
        pool_bytes = min(room, max(CPU_POOL_BYTES, context_blocks * block_bytes))
    if not block_bytes:  # no layer attends
        return (context_blocks + 1) * config.max_num_seqs if pool_bytes > 0 else 0
    # Small models have such small blocks that keeping count of all that fit would cost more than they do.
    return max(0, min(pool_bytes // block_bytes, max(1 << 16, context_blocks * config.max_num_seqs)))


def fit_context(config: EngineConfig, wanted: Capacity, num_blocks: int) -> Capacity:
    pool_tokens = num_blocks * config.block_size
    advice = "add memory, raise --gpu-memory-utilization or --kv-cache-memory-bytes, or use more ranks"
    if not num_blocks:
        raise StartError(f"No memory is left for the KV cache after the weights: {advice}.")
    if config.max_model_len and config.max_model_len > pool_tokens:
        raise StartError(
            f"--max-model-len is {config.max_model_len} tokens but the KV cache holds only {pool_tokens}: "
            f"lower it, {advice}."
        )
    return replace(wanted, num_blocks=num_blocks, max_model_len=min(wanted.max_model_len, pool_tokens))


def _gpu_pool_bytes(
    model: Model, comm: Collectives, config: EngineConfig, wanted: Capacity, num_sharing: int
) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    runner = Runner(model, comm, config, replace(wanted, num_blocks=1))
    run_largest_step(runner, wanted.max_model_len, config.block_size)
    runner.record_all()  # their pool is apart from the eager steps' memory
    free, total = torch.cuda.mem_get_info()
    share = int(total * config.gpu_memory_utilization) // num_sharing - torch.cuda.max_memory_reserved()
    del runner
    model.allocate_cache(1, config.block_size, 1)
    torch.cuda.empty_cache()
    return min(share, free // num_sharing) - GPU_OUTSIDE_TORCH_BYTES - _image_bytes(model, wanted)


def _image_bytes(model: Model, wanted: Capacity) -> int:
    """The GPU memory that encoding the largest image takes, from that of a small one."""
    trial = model.trial_image(wanted.max_model_len)
    if trial is None:
        return 0
    span, growth = trial
    model.encode(span)  # what the libraries allocate once must not be scaled
    torch.cuda.reset_peak_memory_stats()
    model.encode(span)
    return int((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) * growth)
