"""What can be told of a model outside `FAMILIES` from its config alone."""

import json
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError

UNSTATED_CONTEXT = 2048


def read_model_config(raw: dict[str, Any]) -> Any:
    kind = raw["model_type"]
    if kind not in CONFIG_MAPPING:
        raise StartError(f"The architecture {kind!r} is unknown, and a checkpoint's own code is never run.")
    try:
        return AutoConfig.for_model(**json.loads(json.dumps(raw), object_hook=_untag_float))
    except Exception as error:
        raise StartError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def _untag_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if "__float__" in value else value


def model_class(config: Any) -> Any:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise StartError(f"The architecture {config.model_type!r} is not a decoder-only language model.")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def describe(raw: dict[str, Any], engine: EngineConfig) -> tuple[int, int, int]:
    """The vocabulary's size, an embedding's size and the context limit."""
    config = read_model_config(raw)
    kind, cls, text = config.model_type, model_class(config), config.get_text_config()
    if config.architectures and cls.__name__ not in config.architectures:
        raise StartError(f"The architecture {config.architectures} is not implemented; {cls.__name__} is.")
    layer_types = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if layer_types:
        raise StartError(f"{kind} has {min(layer_types)} layers, which are not implemented.")
    for name in ("attention_chunk_size", "alibi"):
        if getattr(text, name, None):
            raise StartError(f"config.json sets {name}, which is not implemented for {kind}.")
    if engine.tensor_parallel_size > 1:
        raise StartError(f"{kind} runs on transformers' modules, which need --tensor-parallel-size 1.")

    limit = getattr(text, "max_position_embeddings", None) or UNSTATED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length it changes the angles of cached keys
        limit = min(limit, rope["original_max_position_embeddings"])
    return text.vocab_size, getattr(text, "word_embed_proj_dim", text.hidden_size), limit
