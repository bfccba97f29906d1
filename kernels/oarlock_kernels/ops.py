"""The op interface: all that a model may do to its activations.

Every back end keeps these rules, and is tested against `reference`:

- Weights and the KV cache have `dtype`. Activations have `activation_dtype` and contiguous rows. Vectors
  (norm weights, biases, recurrence parameters) and logits are float32. Indices are int32.
- On a CPU, a row's result depends on that row alone, to the bit: not on its batch-mates, on how its prompt
  was cut into chunks, or on the number of threads.
- Cache and state that a sequence has not written may hold anything, NaN included, and never reach a result.
- No op waits for a GPU, so any of them can be recorded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A [rows, columns] weight, or a stack of them, in the layout that one back end reads fastest."""

    packed: Tensor
    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's sequences, their tokens laid end to end. The first `num_decodes` have one token each."""

    positions: Tensor  # [axes, tokens]: one axis, or M-RoPE's three
    slots: Tensor  # [tokens]: block * block_size + offset, where each token's KV goes
    query_starts: Tensor  # [sequences + 1]
    context_lens: Tensor  # [sequences], this step's tokens included
    seats: Tensor  # [sequences]: each one's row of `block_tables`, and its slot of recurrent state
    block_tables: Tensor  # [seats, blocks]
    num_decodes: int
    max_query_len: int


@dataclass(frozen=True, slots=True)
class Rotary:
    """Rotates pair (i, i + head_dim / 2) by the angle at positions[axes[i]]."""

    cos_sin: Tensor  # float32 [positions, head_dim]: the cosines, then the sines
    axes: Tensor  # [head_dim / 2]; zeros except under M-RoPE


@dataclass(frozen=True, slots=True)
class Heads:
    """One rank's share of an attention layer. Query head h reads KV head (h + group_offset) // group_size."""

    num_query: int
    num_kv: int
    dim: int  # even, at most 256
    group_size: int
    group_offset: int
    scale: float
    window: int = 0  # a token sees this many, itself included; 0 is all
    softcap: float = 0.0  # scores become softcap * tanh(score / softcap); 0 is off
    rotary: Rotary | None = None
    query_norm: Tensor | None = None  # [dim]: RMS norm of each head, before the rotation
    key_norm: Tensor | None = None
    norm_eps: float = 0.0


@dataclass(frozen=True, slots=True)
class Draws:
    """How to sample each row of logits. The filters apply in this order, after the temperature."""

    temperature: Tensor  # float32; 0 takes the first of the largest logits
    min_p: Tensor  # float32
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    seeds: Tensor  # int64
    positions: Tensor  # int32: a row's noise is a function of its seed and this alone


class Kernels(ABC):
    activation_dtype: torch.dtype

    def __init__(
        self, device: torch.device, dtype: torch.dtype, progress: Tensor, num_threads: int = 1
    ) -> None:
        """`progress` is one int64 in host memory, which another process watches."""
        self.device = device
        self.dtype = dtype
        self.progress = progress
        self.num_threads = num_threads

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Does what every process forked from this one would otherwise repeat. Starts no thread."""

    # Layouts. These run at load time, on tensors of `dtype` on `device`.

    @abstractmethod
    def pack(self, weight: Tensor) -> Matrix:
        """From [rows, columns] or [experts, rows, columns], of any size."""

    @abstractmethod
    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """For `gated_linear` and `experts`. The result has the `rows` of `gate`."""

    @abstractmethod
    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> Tensor:
        """One layer's keys and values. Host memory is not touched until a block is used."""

    # The step.

    @abstractmethod
    def embed(self, token_ids: Tensor, table: Matrix, first_id: int) -> Tensor:
        """Row `id - first_id` of the table for each token, or zeros where the table has no such row."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`x` may be a slice of the columns of a wider tensor."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """`x` may be a slice of the columns of a wider tensor."""

    @abstractmethod
    def gated_linear(self, x: Tensor, gate_up: Matrix) -> Tensor:
        """silu(x @ gate.T) * (x @ up.T)"""

    @abstractmethod
    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        """`linear`, with a float32 result."""

    @abstractmethod
    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> Tensor:
        """Norms and rotates queries and keys, caches keys and values, and attends causally.

        A prefill may read blocks that another prefill of the same batch writes.
        [tokens, (num_query + 2 * num_kv) * dim], which it may overwrite -> [tokens, num_query * dim]
        """

    @abstractmethod
    def experts(
        self, x: Tensor, scores: Tensor, gate_up: Matrix, down: Matrix, top_k: int, renormalize: bool
    ) -> Tensor:
        """Each token's `top_k` gated MLPs, weighted by a softmax of the float32 [tokens, experts] scores."""

    @abstractmethod
    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, batch: Batch) -> Tensor:
        """SiLU of a convolution over each channel's last `width` inputs.

        x [tokens, channels] may be a slice of columns; weight [width, channels]; float32 state
        [seats, width - 1, channels], which counts as zeros for a sequence's first chunk.
        """

    @abstractmethod
    def selective_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
        gate: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Mamba's recurrence. With t = softplus(dt): h = exp(t a) h + t b x, and y = (c h + d x) silu(gate).

        x, dt, gate [tokens, channels] and b, c [tokens, size] may be slices of columns; a [size, channels];
        d [channels]; float32 state [seats, size, channels], which counts as zeros for a first chunk.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """An int32 token for each row, or -1 if the row has a NaN or its largest logit is not finite."""

    def keep_allowed(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """Sets logits[rows[i], t] to -inf unless bit t % 8 of the uint8 bits[i, t // 8] is set."""
        shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
        refused = (bits[:, :, None] >> shifts & 1 == 0).flatten(1)[:, : logits.shape[1]]
        logits.index_copy_(0, rows.long(), logits.index_select(0, rows).masked_fill_(refused, -torch.inf))

    # Running a step.

    @abstractmethod
    def mark(self) -> None:
        """Adds one to `progress` when the device has finished every op before this one."""

    def call(self, function: Callable[[], object]) -> None:
        """Runs foreign work on activations, such as a collective, in order with the ops."""
        function()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """Returns a fast way to run `step` again and again on the same input tensors, with new contents.

        Recording runs nothing. `step` may only use ops, take views and make empty tensors. Recordings
        share their memory, so a result is good until the next replay of any of them.
        """
        return step

    def run(self, step: Callable[[], T]) -> T:
        """Runs `step` once, under the rules of `record`, in whichever way is fastest."""
        return step()

    def recorded_size(self, num_sequences: int) -> int:
        """The size to which a decode batch is padded, so that few recordings serve all."""
        return num_sequences
