"""Tiny random checkpoints, saved by transformers, with a byte-level tokenizer and a chat template.

Six query heads over two KV heads make 3 ranks split a group, and the odd vocabulary pads the last rank.
The weights are large enough that a wrong position, mask or bias changes the logits plainly.
"""

import json
from pathlib import Path

VOCAB_SIZE = 331
HIDDEN_SIZE = 96
SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
END_TOKEN, VISION_START, VISION_END, IMAGE_TOKEN = 2, 3, 4, 5

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": 2,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
    "pad_token_id": 0,
}
DENSE = BASE | {
    "intermediate_size": 112,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
VISION = {
    "text_config": DENSE | MROPE,
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": 6,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
TOWER = {"depth": 2, "num_heads": 2}

CONFIGS = {
    "llama": DENSE | {"tie_word_embeddings": True},
    "mistral": DENSE | {"sliding_window": 20},
    "qwen2": DENSE | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": DENSE | {"head_dim": 32, "attention_bias": True},
    "mixtral": DENSE | {"num_local_experts": 4},
    "qwen3_moe": DENSE
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    | {"mlp_only_layers": [0], "norm_topk_prob": True},
    "jamba": DENSE
    | {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1}
    | {"num_experts": 4, "expert_layer_offset": 0},
    "mamba": BASE | {"use_bias": True},
    "qwen2_vl": VISION | {"vision_config": TOWER | {"embed_dim": 32, "hidden_size": HIDDEN_SIZE}},
    "qwen2_5_vl": VISION
    | {
        "vision_config": TOWER
        | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": HIDDEN_SIZE}
        | {"fullatt_block_indexes": [1], "window_size": 56}
    },
    "gpt2": BASE | {"n_head": 6, "n_positions": 2048, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": DENSE
    | {"head_dim": 16, "sliding_window": 20, "query_pre_attn_scalar": 24}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
}


def tiny_checkpoint(family, parent_folder, name=None, save_options=None, **settings) -> Path:
    """Makes `parent_folder/name` once. `family` is a model_type, and `settings` go to its config."""
    folder = Path(parent_folder, name or family)
    if (folder / "tokenizer.json").exists():
        return folder
    import torch
    from transformers import AutoConfig

    config = AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS.get(family, DENSE) | settings)))
    model = auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    for weight_name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.dim() > 1:
            fan_in = weight.shape[-1] if "experts" in weight_name else weight[0].numel()
            weight.data.copy_(noise * 1.5 / fan_in**0.5)
        else:
            weight.data.copy_(noise * 0.2 + (0 if weight_name.endswith("bias") else 1))
    model.save_pretrained(folder, **save_options or {})
    if hasattr(config, "vision_config"):
        save_image_processor(folder)
    save_tokenizer(folder)
    return folder


def auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "Ġtaeosinr" for second in "aeiotnsr"][: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    tokenizer.save(str(folder / "tokenizer.json"))


def save_image_processor(folder):
    settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 56 * 56,
        "max_pixels": 896 * 896,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.25, 0.3, 0.2],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
