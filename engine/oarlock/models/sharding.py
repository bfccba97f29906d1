"""Builds one rank's decoder: which slice of which tensor goes where.

A layer's first matrices are cut by rows and its last by columns, so one all-reduce ends it.
"""

from functools import cached_property

import torch
from torch import Tensor

from oarlock.comm.collectives import Collectives
from oarlock.config.errors import StartError
from oarlock.layers.mixers import Attention, Mamba
from oarlock.layers.tokenwise import MLP, MoE, Norm, Vocabulary
from oarlock.models.architecture import AttentionSpec, MambaSpec, MLPSpec, MoESpec
from oarlock.models.decoder import Block, Decoder
from oarlock.models.sources import Part
from oarlock.models.spec import DecoderSpec
from oarlock.models.weights import Weights
from oarlock_kernels.ops import Heads, Rotary

TILE = 64  # the kernels are fastest on multiples of this


def share(total: int, rank: int, num_ranks: int, tile: int = 1) -> range:
    """A rank's run of `total` items, in whole tiles if each rank can have a few. Rank 0's is the shortest."""
    if total < num_ranks:
        raise StartError(f"--tensor-parallel-size {num_ranks} is more than a layer's width of {total}.")
    tile = tile if total >= 4 * tile * num_ranks else 1
    start, stop = (total // tile * edge // num_ranks * tile for edge in (rank, rank + 1))
    return range(start, total if rank == num_ranks - 1 else stop)


class Sharder:
    def __init__(self, spec: DecoderSpec, comm: Collectives, weights: Weights) -> None:
        self.spec = spec
        self.a = spec.architecture
        self.comm = comm
        self.weights = weights

    def decoder(self) -> Decoder:
        # The largest tensors come first, so that their passing copies do not add to the peak.
        vocabulary = self._vocabulary()
        blocks = [self._block(layer) for layer in range(len(self.spec.blocks))]
        vision = None
        if self.spec.takes_images:
            from oarlock.models.vision import VisionTower

            vision = VisionTower(self.spec, self.weights)
        return Decoder(self.comm.kernels, vocabulary, blocks, self._norm("norm"), vision)

    def _vocabulary(self) -> Vocabulary:
        shape = (self.a.vocab_size, self.a.hidden_size)
        length = -(-self.a.vocab_size // self.comm.size)
        rows = range(self.comm.rank * length, (self.comm.rank + 1) * length)
        table, head = (Part(name, shape, rows) for name in ("embed_tokens.weight", "lm_head.weight"))
        if self.a.tie_word_embeddings:
            return Vocabulary(self.comm, self.a.vocab_size, *self.weights.tied(table, head))
        return Vocabulary(self.comm, self.a.vocab_size, self.weights.matrix(table), self.weights.matrix(head))

    def _block(self, layer: int) -> Block:
        mixer_spec, mlp_spec = self.spec.blocks[layer]
        at = f"layers.{layer}"
        mixer: Attention | Mamba
        if isinstance(mixer_spec, AttentionSpec):
            mixer = self._attention(f"{at}.self_attn", mixer_spec)
        else:
            mixer = self._mamba(f"{at}.mamba", mixer_spec)
        block = Block(self._norm(f"{at}.input_layernorm"), mixer, None, None)
        if mlp_spec:
            block.mlp_norm = self._norm(f"{at}.post_attention_layernorm")
            if isinstance(mlp_spec, MoESpec):
                block.mlp = self._moe(f"{at}.mlp", mlp_spec)
            else:
                block.mlp = self._mlp(f"{at}.mlp", mlp_spec)
        return block

    def _norm(self, at: str) -> Norm:
        return Norm(self.comm.kernels, self._scale(at, self.a.hidden_size), self.a.rms_norm_eps)

    def _attention(self, at: str, spec: AttentionSpec) -> Attention:
        a, dim = self.a, self.a.head_size
        group_size = a.num_attention_heads // a.num_kv_heads
        query = share(a.num_attention_heads, self.comm.rank, self.comm.size)
        kv = range(query[0] // group_size, query[-1] // group_size + 1)  # neighbours may hold the same ones
        q, k, v = (
            Part(
                f"{at}.{name}_proj.weight",
                (total * dim, a.hidden_size),
                range(own.start * dim, own.stop * dim),
            )
            for name, total, own in (
                ("q", a.num_attention_heads, query),
                ("k", a.num_kv_heads, kv),
                ("v", a.num_kv_heads, kv),
            )
        )
        out = Part(f"{at}.o_proj.weight", q.shape[::-1], columns=q.rows)
        heads = Heads(
            num_query=len(query),
            num_kv=len(kv),
            dim=dim,
            group_size=group_size,
            group_offset=query.start % group_size,
            scale=dim**-0.5,
            window=spec.window or 0,
            rotary=self._rotary,
            query_norm=self._scale(f"{at}.q_norm", dim) if spec.head_norms else None,
            key_norm=self._scale(f"{at}.k_norm", dim) if spec.head_norms else None,
            norm_eps=a.rms_norm_eps,
        )
        return Attention(
            self.comm,
            heads,
            qkv=self.weights.matrix(q, k, v),
            qkv_bias=self.weights.vector(q.bias, k.bias, v.bias) if spec.qkv_bias else None,
            out=self.weights.matrix(out),
            out_bias=self._summed_bias(out) if spec.out_bias else None,
        )

    @cached_property
    def _rotary(self) -> Rotary | None:
        rope, dim, device = self.a.rope_parameters, self.a.head_size, self.comm.kernels.device
        if rope is None:
            return None
        cos_sin = self.weights.tensor("rotary", lambda: rope.cos_sin(dim, self.spec.max_model_len, device))
        return Rotary(cos_sin, rope.axes(dim, device))

    def _mamba(self, at: str, spec: MambaSpec) -> Mamba:
        a, weights, total = self.a, self.weights, self.a.mamba_channels
        own = self._share(total)
        x, gate = (
            Part(f"{at}.in_proj.weight", (2 * total, a.hidden_size), range(own.start + skip, own.stop + skip))
            for skip in (0, total)
        )
        conv = Part(f"{at}.conv1d.weight", (total, 1, a.mamba_d_conv), own)
        sizes = {"dt": a.dt_rank, "b": a.mamba_d_state, "c": a.mamba_d_state}
        dt = Part(f"{at}.dt_proj.weight", (total, a.dt_rank), own)
        out = Part(f"{at}.out_proj.weight", (a.hidden_size, total), columns=own)
        d = weights.vector(Part(f"{at}.D", (total,), own))
        return Mamba(
            self.comm,
            x_gate=weights.matrix(x, gate),
            x_gate_bias=weights.vector(x.bias, gate.bias) if a.mamba_proj_bias else None,
            conv=weights.vector(conv)[:, 0].T.contiguous(),
            conv_bias=weights.vector(conv.bias) if a.mamba_conv_bias else torch.zeros_like(d),
            selection=weights.matrix(Part(f"{at}.x_proj.weight", (sum(sizes.values()), total), columns=own)),
            selection_norms=(
                [self._scale(f"{at}.{name}_layernorm", size) for name, size in sizes.items()]
                if spec.selection_norms
                else None
            ),
            norm_eps=a.rms_norm_eps,
            dt=weights.matrix(dt),
            dt_bias=weights.vector(dt.bias),
            a=-weights.vector(Part(f"{at}.A_log", (total, a.mamba_d_state), own)).exp().T.contiguous(),
            d=d,
            out=weights.matrix(out),
            out_bias=self._summed_bias(out) if a.mamba_proj_bias else None,
        )

    def _mlp(self, at: str, spec: MLPSpec) -> MLP:
        gate, up, down = self._mlp_parts(at, spec.width)
        return MLP(self.comm, self.weights.gated(gate, up), self.weights.matrix(down))

    def _moe(self, at: str, spec: MoESpec) -> MoE:
        a = self.a
        experts = [self._mlp_parts(f"{at}.experts.{expert}", spec.width) for expert in range(a.num_experts)]
        router = self.weights.matrix(Part(f"{at}.gate.weight", (a.num_experts, a.hidden_size)))
        gate_up, down = self.weights.experts(*zip(*experts, strict=True))
        return MoE(self.comm, router, gate_up, down, a.num_experts_per_tok, spec.renormalize)

    def _mlp_parts(self, at: str, width: int) -> tuple[Part, Part, Part]:
        own, hidden = self._share(width), self.a.hidden_size
        return (
            Part(f"{at}.gate_proj.weight", (width, hidden), own),
            Part(f"{at}.up_proj.weight", (width, hidden), own),
            Part(f"{at}.down_proj.weight", (hidden, width), columns=own),
        )

    def _share(self, total: int) -> range:
        return share(total, self.comm.rank, self.comm.size, TILE)

    def _scale(self, at: str, size: int) -> Tensor:
        return self.weights.vector(Part(f"{at}.weight", (size,)))

    def _summed_bias(self, matrix: Part) -> Tensor | None:
        bias = self.weights.vector(matrix.bias)
        return bias if self.comm.rank == 0 else None
