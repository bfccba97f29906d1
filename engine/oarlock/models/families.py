"""How each family's config and weight names map onto the one decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock.models.architecture import Architecture, AttentionSpec, BlockSpec, MambaSpec, MLPSpec, MoESpec


@dataclass(frozen=True)
class Family:
    class_name: str  # in config.json's `architectures`
    block: Callable[[Architecture, int], BlockSpec]
    defaults: dict[str, Any]  # for what config.json leaves out, where `Architecture` has another or none
    rope_theta: float | None = 1e4  # None: no rotary embedding
    config_names: dict[str, str] = field(default_factory=dict)  # theirs -> ours
    weight_names: dict[str, str] = field(default_factory=dict)  # regular expression -> replacement
    vision_tower: str | None = None  # a class in the family's transformers module


def _llama(a: Architecture, layer: int) -> BlockSpec:
    return AttentionSpec(qkv_bias=a.attention_bias, out_bias=a.attention_bias), MLPSpec(a.intermediate_size)


def _mistral(a: Architecture, layer: int) -> BlockSpec:
    full = a.layer_types is not None and a.layer_types[layer] == "full_attention"
    return AttentionSpec(None if full else a.sliding_window), MLPSpec(a.intermediate_size)


def _mixtral(a: Architecture, layer: int) -> BlockSpec:
    return AttentionSpec(a.sliding_window), MoESpec(a.intermediate_size, renormalize=True)


def _qwen_window(a: Architecture, layer: int) -> int | None:
    late = layer >= (a.max_window_layers or 0)
    slides = a.layer_types[layer] == "sliding_attention" if a.layer_types else late
    return a.sliding_window if a.use_sliding_window and slides else None


def _qwen2(a: Architecture, layer: int) -> BlockSpec:
    return AttentionSpec(_qwen_window(a, layer), qkv_bias=True), MLPSpec(a.intermediate_size)


def _qwen3(a: Architecture, layer: int) -> BlockSpec:
    attention = AttentionSpec(_qwen_window(a, layer), a.attention_bias, a.attention_bias, head_norms=True)
    return attention, MLPSpec(a.intermediate_size)


def _qwen3_moe(a: Architecture, layer: int) -> BlockSpec:
    window = a.sliding_window if a.use_sliding_window else None
    attention = AttentionSpec(window, a.attention_bias, a.attention_bias, head_norms=True)
    if not a.num_experts or (layer + 1) % a.decoder_sparse_step or layer in (a.mlp_only_layers or ()):
        return attention, MLPSpec(a.intermediate_size)
    return attention, MoESpec(a.moe_intermediate_size or a.intermediate_size, a.norm_topk_prob)


def _jamba(a: Architecture, layer: int) -> BlockSpec:
    attends = layer % a.attn_layer_period == a.attn_layer_offset
    sparse = a.num_experts > 1 and layer % a.expert_layer_period == a.expert_layer_offset
    return (
        AttentionSpec() if attends else MambaSpec(selection_norms=True),
        MoESpec(a.intermediate_size, renormalize=False) if sparse else MLPSpec(a.intermediate_size),
    )


def _mamba(a: Architecture, layer: int) -> BlockSpec:
    return MambaSpec(), None


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2_VL = Family(
    "Qwen2VLForConditionalGeneration",
    _qwen2,
    _QWEN | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_window_layers": 80},
    rope_theta=1e6,
    weight_names={r"^language_model\.": ""},
    vision_tower="Qwen2VisionTransformerPretrainedModel",
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, {"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", _mistral, _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, _QWEN | {"num_key_value_heads": 32}),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, _QWEN | {"num_key_value_heads": 32, "head_dim": 128}),
    "mixtral": Family(
        "MixtralForCausalLM",
        _mixtral,
        _MISTRAL | {"rms_norm_eps": 1e-5, "num_experts": 8},
        rope_theta=1e6,
        config_names={"num_local_experts": "num_experts"},
        weight_names={"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _qwen3_moe,
        _QWEN
        | {
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        config_names={"num_local_experts": "num_experts"},
    ),
    "jamba": Family(
        "JambaForCausalLM",
        _jamba,
        {"max_position_embeddings": 262144, "num_key_value_heads": 8, "num_experts": 16},
        rope_theta=None,
        weight_names={
            "feed_forward": "mlp",
            "router": "gate",
            "pre_ff_layernorm": "post_attention_layernorm",
            "final_layernorm": "norm",
        },
    ),
    "mamba": Family(
        "MambaForCausalLM",
        _mamba,
        {"rms_norm_eps": 1e-5, "tie_word_embeddings": True, "num_attention_heads": 1, "intermediate_size": 1}
        | {"max_position_embeddings": 32768},  # Mamba has no limit of its own
        rope_theta=None,
        config_names={
            "layer_norm_epsilon": "rms_norm_eps",
            "state_size": "mamba_d_state",
            "conv_kernel": "mamba_d_conv",
            "expand": "mamba_expand",
            "time_step_rank": "mamba_dt_rank",
            "use_conv_bias": "mamba_conv_bias",
            "use_bias": "mamba_proj_bias",
        },
        weight_names={
            r"^backbone\.": "",
            r"^embeddings?\.": "embed_tokens.",
            r"\.norm\.": ".input_layernorm.",
            "mixer": "mamba",
            "norm_f": "norm",
        },
    ),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": replace(
        _QWEN2_VL,
        class_name="Qwen2_5_VLForConditionalGeneration",
        vision_tower="Qwen2_5_VisionTransformerPretrainedModel",
    ),
}
