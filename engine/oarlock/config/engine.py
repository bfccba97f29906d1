"""What shapes the ranks. Each field is a flag of `oarlock serve` and an argument of `LLM`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from oarlock.config.errors import StartError

Positive = Annotated[int, Meta(ge=1)]


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1, description="A hub id or a folder.")]
    revision: Annotated[str | None, Meta(description="The hub branch, tag or commit.")] = None
    tokenizer: Annotated[str | None, Meta(description="A hub id or a folder, if not the model's.")] = None
    download_dir: Annotated[str | None, Meta(description="Where hub downloads are cached.")] = None
    hf_overrides: Annotated[dict[str, Any], Meta(description="JSON that is laid over config.json.")] = {}
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], Meta(description="dummy makes random weights.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], Meta(description="Of weights and the KV cache.")
    ] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], Meta(description="auto takes GPUs if any.")] = "auto"
    kernels: Annotated[
        Literal["auto", "reference", "numba", "triton"],
        Meta(description="auto is numba on a CPU and triton on a GPU."),
    ] = "auto"
    num_threads: Annotated[
        Positive | None, Meta(description="For each CPU rank. Unset: its share of the CPU limit.")
    ] = None
    enforce_eager: Annotated[bool, Meta(description="Never record and replay a step.")] = False

    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="The context limit. Unset: the model's, or what fits in memory."),
    ] = None
    max_num_seqs: Annotated[int, Meta(ge=1, le=16384, description="The most requests that run at once.")] = (
        256
    )
    max_num_batched_tokens: Annotated[
        Positive | None, Meta(description="The most tokens in a step. Unset: 512 on a CPU, 8192 on a GPU.")
    ] = None
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"], Meta(description="priority runs lower `priority` values first.")
    ] = "fcfs"
    enable_prefix_caching: Annotated[bool, Meta(description="Reuse the KV of earlier prompts.")] = True
    block_size: Annotated[Literal[16, 32, 64, 128], Meta(description="Tokens in a KV block.")] = 16
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1, description="The share of each GPU's memory to use.")
    ] = 0.92
    kv_cache_memory_bytes: Annotated[Positive | None, Meta(description="Each rank's KV pool size.")] = None
    num_gpu_blocks_override: Annotated[
        Positive | None, Meta(description="The KV pool's size in blocks, on any device.")
    ] = None

    tensor_parallel_size: Annotated[Positive, Meta(description="Ranks in the group, on all nodes.")] = 1
    disable_custom_all_reduce: Annotated[
        bool, Meta(description="CPU ranks use gloo, not shared memory and sockets of their own.")
    ] = False
    nnodes: Annotated[Positive, Meta(description="Machines or pods in the group.")] = 1
    node_rank: Annotated[int, Meta(ge=0, description="This member's place. 0 leads.")] = 0
    master_addr: Annotated[str, Meta(description="The leader's address.")] = "127.0.0.1"
    master_port: Annotated[
        int, Meta(ge=1, le=65534, description="Members reach the leader on this port and the next.")
    ] = 29501

    def __post_init__(self) -> None:
        if self.tensor_parallel_size % self.nnodes:
            raise StartError(
                f"--tensor-parallel-size {self.tensor_parallel_size} must be a multiple "
                f"of --nnodes {self.nnodes}."
            )
        if self.node_rank >= self.nnodes:
            raise StartError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}.")

    @property
    def ranks_per_node(self) -> int:
        return self.tensor_parallel_size // self.nnodes
