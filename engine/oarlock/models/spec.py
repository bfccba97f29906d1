"""What a checkpoint is, and whether it can be served. All is decided before any weight is read."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from oarlock.config.checkpoint import read_config
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.models.architecture import Architecture, AttentionSpec, BlockSpec, MambaSpec
from oarlock.models.families import FAMILIES, Family

MAX_HEAD_SIZE = 256

# Settings that would change the result, with the values that the decoder implements.
IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "linear", "dynamic", "llama3", "yarn"),
    "rope_interleaved": (False,),
    "mrope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "llama_4_scaling_beta": (),
    "per_layer_config": ({},),
}


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_model_len: int  # --max-model-len, or the model's limit
    dtype: torch.dtype
    recurrent: bool = False
    takes_images: bool = False
    folder: Path
    raw: dict[str, Any]  # config.json, with --hf-overrides


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec):
    """A model of one of `FAMILIES`. Any other runs on transformers' modules."""

    family: Family
    architecture: Architecture
    blocks: list[BlockSpec]


def read_spec(folder: str | Path, config: EngineConfig) -> ModelSpec:
    raw = read_config(folder, config.hf_overrides)
    family = FAMILIES.get(raw["model_type"])
    if family is None:
        from oarlock.models.fallback_spec import describe

        vocab_size, hidden_size, limit = describe(raw, config)
        return ModelSpec(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            max_model_len=_context(limit, config),
            dtype=_dtype(raw, config),
            folder=Path(folder),
            raw=raw,
        )

    a = _read_architecture(raw, family)
    blocks = [family.block(a, layer) for layer in range(a.num_hidden_layers)]
    _check_sizes(a, blocks, config.tensor_parallel_size)
    limit = a.max_position_embeddings
    return DecoderSpec(
        vocab_size=a.vocab_size,
        hidden_size=a.hidden_size,
        max_model_len=_context(
            a.rope_parameters.context_limit(limit) if a.rope_parameters else limit, config
        ),
        dtype=_dtype(raw, config),
        recurrent=any(isinstance(mixer, MambaSpec) for mixer, _ in blocks),
        takes_images=family.vision_tower is not None,
        folder=Path(folder),
        raw=raw,
        family=family,
        architecture=a,
        blocks=blocks,
    )


def _read_architecture(raw: dict[str, Any], family: Family) -> Architecture:
    classes = raw.get("architectures") or [family.class_name]
    if family.class_name.lower() not in str(classes).lower():  # early checkpoints say LLaMAForCausalLM
        raise StartError(f"The architecture {classes} is not implemented; {family.class_name} is.")

    text = _section(raw, "text_config")
    fields = family.defaults | {
        family.config_names.get(key, key): value for key, value in (raw | text).items()
    }
    if raw.get("tie_word_embeddings") is True:  # either level of a vision model's config may say so
        fields["tie_word_embeddings"] = True
    rope = _read_rope(fields, family)
    fields["rope_parameters"] = rope
    for key, value in (fields | (rope or {})).items():
        if key in IMPLEMENTED and value is not None and value not in IMPLEMENTED[key]:
            raise StartError(f"config.json sets {key} to {json.dumps(value)}, which is not implemented.")
    try:
        a = msgspec.convert(fields, Architecture, strict=False)
    except msgspec.ValidationError as error:
        problem = re.sub(r"\$\.", "", str(error))
        raise StartError(f"config.json is not valid: {problem}.") from error
    if a.layer_types is not None and family.rope_theta:
        if unknown := set(a.layer_types) - {"full_attention", "sliding_attention"}:
            raise StartError(f"config.json has the layer type {min(unknown)!r}, which is not implemented.")
        if len(a.layer_types) < a.num_hidden_layers:
            raise StartError(f"config.json's layer_types does not cover its {a.num_hidden_layers} layers.")
    return a


def _read_rope(fields: dict[str, Any], family: Family) -> dict[str, Any] | None:
    """Older configs spread `rope_parameters` over `rope_theta` and `rope_scaling`, and say `type`."""
    if family.rope_theta is None:
        return None
    limit = fields["max_position_embeddings"]
    rope = {
        "rope_theta": fields.get("rope_theta") or family.rope_theta,
        "original_max_position_embeddings": limit,
    }
    for name in ("rope_parameters", "rope_scaling"):
        section = {key: value for key, value in _section(fields, name).items() if value is not None}
        if any(isinstance(value, dict) for value in section.values()):
            raise StartError(f"config.json sets {name} for each layer type, which is not implemented.")
        kind = section.get("rope_type", section.get("type", rope.get("rope_type", "default")))
        rope |= section | {"rope_type": "default" if kind == "mrope" else kind}
    if trained := fields.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = trained
    if rope["rope_type"] in ("linear", "llama3", "yarn") and "factor" not in rope:
        raise StartError(f"config.json's {rope['rope_type']} RoPE scaling needs a factor.")
    rope["mrope_section"] = rope.get("mrope_section", (16, 24, 24)) if family.vision_tower else None
    return rope


def _section(fields: dict[str, Any], name: str) -> dict[str, Any]:
    section = fields.get(name) or {}
    if not isinstance(section, dict):
        raise StartError(f"config.json's {name} must be an object, not {json.dumps(section)}.")
    return section


def _check_sizes(a: Architecture, blocks: list[BlockSpec], num_ranks: int) -> None:
    if a.num_experts > 1 and a.num_experts_per_tok > a.num_experts:
        raise StartError(f"config.json's num_experts_per_tok is more than its {a.num_experts} experts.")
    if not any(isinstance(mixer, AttentionSpec) for mixer, _ in blocks):
        return
    if num_ranks > a.num_attention_heads:
        raise StartError(
            f"--tensor-parallel-size {num_ranks} is more than the model's "
            f"{a.num_attention_heads} attention heads."
        )
    if a.num_attention_heads % a.num_kv_heads:
        raise StartError(
            f"config.json's num_attention_heads, {a.num_attention_heads}, is not a multiple of "
            f"its num_key_value_heads, {a.num_kv_heads}."
        )
    if a.head_size % 2 or not 0 < a.head_size <= MAX_HEAD_SIZE:
        raise StartError(
            f"A head_dim of {a.head_size} is not implemented; even sizes to {MAX_HEAD_SIZE} are."
        )
    sections = a.rope_parameters and a.rope_parameters.mrope_section
    if sections and sum(sections) != a.head_size // 2:
        raise StartError(f"config.json's mrope_section must add up to {a.head_size // 2}, half a head.")


def _context(limit: int, config: EngineConfig) -> int:
    if config.max_model_len and config.max_model_len > limit:
        raise StartError(f"--max-model-len {config.max_model_len} is more than the model's limit of {limit}.")
    return config.max_model_len or limit


def _dtype(raw: dict[str, Any], config: EngineConfig) -> torch.dtype:
    name: str = config.dtype
    if name == "auto":
        on_gpu = config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available())
        published = raw.get("dtype") or raw.get("torch_dtype")
        name = "float16" if on_gpu and published == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
