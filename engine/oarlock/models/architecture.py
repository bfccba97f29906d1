"""The fields of config.json that shape the decoder, under Llama's names where it has one.

transformers' config classes would read them too, but importing those takes longer than loading a small model.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from oarlock.config.engine import Positive
from oarlock.layers.rotary import Rope

Count = Annotated[int, Meta(ge=0)]


class Architecture(Struct, frozen=True, kw_only=True):
    vocab_size: Positive
    hidden_size: Positive
    num_hidden_layers: Annotated[int, Meta(ge=1, le=10_000)]
    intermediate_size: Positive
    max_position_embeddings: Positive
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False

    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    attention_bias: bool = False
    rope_parameters: Rope | None = None
    sliding_window: Positive | None = None
    use_sliding_window: bool | None = False
    max_window_layers: Count | None = None
    layer_types: list[str] | None = None

    num_experts: Count = 0
    num_experts_per_tok: Positive = 2
    moe_intermediate_size: Positive | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None
    expert_layer_period: Positive = 2
    expert_layer_offset: Count = 1

    attn_layer_period: Positive = 8
    attn_layer_offset: Count = 4
    mamba_d_state: Positive = 16
    mamba_d_conv: Annotated[int, Meta(ge=2)] = 4
    mamba_expand: Positive = 2
    mamba_dt_rank: Positive | Literal["auto"] = "auto"
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def mamba_channels(self) -> int:
        return self.mamba_expand * self.hidden_size

    @property
    def dt_rank(self) -> int:
        return -(-self.hidden_size // 16) if self.mamba_dt_rank == "auto" else self.mamba_dt_rank


@dataclass(frozen=True)
class AttentionSpec:
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False


@dataclass(frozen=True)
class MambaSpec:
    selection_norms: bool = False


@dataclass(frozen=True)
class MLPSpec:
    width: int


@dataclass(frozen=True)
class MoESpec:
    width: int
    renormalize: bool


BlockSpec = tuple[AttentionSpec | MambaSpec, MLPSpec | MoESpec | None]
