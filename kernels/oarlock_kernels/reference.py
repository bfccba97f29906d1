"""The ops in plain torch: slow, short, and the measure of the other back ends.

It computes in float32 on any device. Unlike the tuned back ends it waits for a GPU, and the last bit of a
row may depend on the batch, because torch picks its matrix routine by shape.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from oarlock_kernels.ops import Batch, Draws, Heads, Kernels, Matrix, Rotary


class ReferenceKernels(Kernels):
    activation_dtype = torch.float32

    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(weight.clone(memory_format=torch.contiguous_format), *weight.shape[-2:])

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return Matrix(torch.cat([gate, up], dim=-2), *gate.shape[-2:])

    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> Tensor:
        shape = (2, num_blocks, block_size, heads.num_kv, heads.dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int) -> Tensor:
        rows = token_ids.long() - first_id
        present = (rows >= 0) & (rows < table.rows)
        return torch.where(present[:, None], table.packed[rows * present].float(), 0.0)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.float()
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        y = _project(x, weight.packed)
        return y if bias is None else y + bias

    def gated_linear(self, x: Tensor, gate_up: Matrix) -> Tensor:
        return _gate(x, gate_up.packed)

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        return _project(x, head.packed)

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> Tensor:
        by_head = qkv.float().unflatten(1, (-1, heads.dim))
        q, k, v = by_head.split([heads.num_query, heads.num_kv, heads.num_kv], dim=1)
        if heads.query_norm is not None:
            q = self.rms_norm(q, heads.query_norm, heads.norm_eps)
        if heads.key_norm is not None:
            k = self.rms_norm(k, heads.key_norm, heads.norm_eps)
        if heads.rotary is not None:
            q, k = _rotate(q, heads.rotary, batch.positions), _rotate(k, heads.rotary, batch.positions)
        cache.flatten(1, 2)[:, batch.slots.long()] = torch.stack([k, v]).to(cache.dtype)

        kv_of_query = [(head + heads.group_offset) // heads.group_size for head in range(heads.num_query)]
        out = torch.zeros(q.shape, device=self.device)
        for seat, tokens, context_len in _sequences(batch):
            blocks = batch.block_tables[seat, : math.ceil(context_len / cache.shape[2])].long()
            keys, values = cache[:, blocks].flatten(1, 2)[:, :context_len, kv_of_query].float()
            scores = torch.einsum("qhd,khd->hqk", q[tokens], keys) * heads.scale
            if heads.softcap:
                scores = heads.softcap * torch.tanh(scores / heads.softcap)
            places = torch.arange(context_len, device=self.device)
            distance = places[context_len - scores.shape[1] :, None] - places
            unseen = (distance < 0) | (distance >= (heads.window or context_len))
            weights = scores.masked_fill(unseen, -math.inf).softmax(-1)
            out[tokens] = torch.einsum("hqk,khd->qhd", weights, values)
        return out.flatten(1)

    def experts(
        self, x: Tensor, scores: Tensor, gate_up: Matrix, down: Matrix, top_k: int, renormalize: bool
    ) -> Tensor:
        shares, chosen = scores.softmax(-1).topk(top_k)
        if renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        out = scores.new_zeros(len(x), down.rows)
        for expert in chosen.unique().tolist():
            tokens, choices = torch.where(chosen == expert)
            y = _project(_gate(x[tokens], gate_up.packed[expert]), down.packed[expert])
            out[tokens] += y * shares[tokens, choices, None]
        return out

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, batch: Batch) -> Tensor:
        out = weight.new_zeros(x.shape)
        for seat, tokens, context_len in _sequences(batch):
            length = tokens.stop - tokens.start
            before = state[seat] if context_len > length else torch.zeros_like(state[seat])
            inputs = torch.cat([before, x[tokens].float()])
            out[tokens] = silu((inputs.unfold(0, len(weight), 1) * weight.T).sum(-1) + bias)
            state[seat] = inputs[length:]
        return out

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
        x, b, c, t = x.float(), b.float(), c.float(), softplus(dt.float())
        y = x.new_zeros(x.shape)
        for seat, tokens, context_len in _sequences(batch):
            h = state[seat] if context_len > tokens.stop - tokens.start else torch.zeros_like(state[seat])
            for i in range(tokens.start, tokens.stop):
                h = torch.exp(t[i] * a) * h + b[i, :, None] * (t[i] * x[i])
                y[i] = c[i] @ h
            state[seat] = h
        return (y + d * x) * silu(gate.float())

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = [_draw(row, draws, index) for index, row in enumerate(logits.cpu())]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)

    def mark(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.progress += 1


def allowed_probabilities(logits: Tensor, draws: Draws, row: int) -> Tensor:
    """The distribution that `sample` draws from, for one row of logits whose temperature is not 0."""
    probabilities = (logits.double() / float(draws.temperature[row])).softmax(-1)
    probabilities[probabilities < float(draws.min_p[row]) * probabilities.max()] = 0
    # Tokens that tie with the last one admitted are admitted too, so the order of ids does not matter.
    if top_k := min(int(draws.top_k[row]), len(logits)):
        probabilities[probabilities < probabilities.topk(top_k).values[-1]] = 0
    if (top_p := float(draws.top_p[row])) < 1:
        descending = probabilities.sort(descending=True).values
        last = int((descending.cumsum(0) < top_p * descending.sum()).sum())
        probabilities[probabilities < descending[min(last, len(logits) - 1)]] = 0
    return probabilities / probabilities.sum()


def _draw(logits: Tensor, draws: Draws, row: int) -> int:
    if not logits.max().isfinite():  # max passes a NaN on
        return -1
    if draws.temperature[row] == 0:
        return int(logits.argmax())
    generator = np.random.default_rng([int(draws.seeds[row]) % 2**64, int(draws.positions[row])])
    noise = torch.from_numpy(generator.gumbel(size=len(logits)))
    return int((allowed_probabilities(logits, draws, row).log() + noise).argmax())


def _sequences(batch: Batch) -> Iterator[tuple[int, slice, int]]:
    """Each sequence's seat, rows of the batch and context length."""
    starts = batch.query_starts.tolist()
    return zip(batch.seats.tolist(), map(slice, starts, starts[1:]), batch.context_lens.tolist(), strict=True)


def _project(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float().T


def _gate(x: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = _project(x, gate_up).chunk(2, dim=-1)
    return silu(gate) * up


def _rotate(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    pair_positions = positions[rotary.axes.long()].T.long()  # [tokens, dim / 2]
    cos, sin = (table.gather(0, pair_positions)[:, None] for table in rotary.cos_sin.chunk(2, dim=1))
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
