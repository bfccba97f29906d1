"""Models outside the families run on transformers' modules, or are refused. None gives wrong text."""

import pytest

from oarlock.config.errors import StartError
from support.checkpoints import DENSE
from support.oracle import assert_same_logits, expected_logits, load_rank, random_tokens, rank_logits

WINDOW = {"head_dim": 16, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3 = {
    "text_config": DENSE | WINDOW,
    "vision_config": TOWER | {"image_size": 32},
    "mm_tokens_per_image": 4,
}
LATENT = {"num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "n_routed_experts": 8}
LATENT |= {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma", {"head_dim": 16}),
        ("gemma3_text", WINDOW),
        ("gemma3", GEMMA3),
        ("deepseek_v3", LATENT),
        ("phi", {}),
        ("phi3", {"sliding_window": 20}),
        ("olmo", {"clip_qkv": 1.0}),
        ("olmo2", {}),
        ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.1}),
        ("opt", {"ffn_dim": 112, "word_embed_proj_dim": 48}),
    ],
)
def test_attention_only_model_equals_transformers(tiny, family, settings):
    folder, prompt = tiny(family, **settings), random_tokens(50)
    assert_same_logits(rank_logits(load_rank(folder), prompt), expected_logits(folder, prompt))


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("bloom", {}, "'bloom' cannot be served"),
        ("plbart", {"decoder_layers": 1, "decoder_attention_heads": 2}, "its tokens' positions"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}, "attention sinks"),
        ("lfm2", {"full_attn_idxs": [1]}, "conv layers"),
        ("bert", {}, "'bert' cannot be served"),
    ],
)
def test_model_that_paged_attention_cannot_run_is_refused(tiny, family, settings, named):
    with pytest.raises(StartError, match=named):
        load_rank(tiny(family, **settings))


def test_mixing_of_tokens_outside_attention_is_caught_when_loading(tiny, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    monkeypatch.setattr(GPT2MLP, "forward", lambda _, x: x.cumsum(1))
    with pytest.raises(StartError, match="its logits differ from transformers'"):
        load_rank(tiny("gpt2"))


def test_several_ranks_are_refused(tiny):
    with pytest.raises(StartError, match=r"gpt2 .* --tensor-parallel-size 1"):
        load_rank(tiny("gpt2"), size=2)


def test_bfloat16_stays_near_float32(tiny):
    prompt = random_tokens(50)
    logits = rank_logits(load_rank(tiny("gemma2"), dtype="bfloat16"), prompt)
    expected = expected_logits(tiny("gemma2"), prompt)
    assert (logits - expected).std() < 0.05 * expected.std()
