"""Checkpoints as they are really published give transformers' logits, or are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from oarlock.config.checkpoint import fetch
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.models.families import FAMILIES
from oarlock.models.spec import read_spec
from support.checkpoints import CONFIGS, tiny_checkpoint
from support.oracle import assert_same_logits, load_rank, random_tokens, rank_logits, transformers_model

PROMPT = random_tokens(70)
YARN = {"factor": 4.0, "original_max_position_embeddings": 512}


def assert_equals_transformers(folder, original=None, **flags):
    expected = transformers_model(original or folder)(torch.tensor([PROMPT]), use_cache=False).logits[0]
    assert_same_logits(rank_logits(load_rank(folder, **flags), PROMPT), expected)


def spec_of(folder, **flags):
    return read_spec(folder, EngineConfig(model=str(folder), **flags))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2},
        {"type": "dynamic", "factor": 2.0},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | YARN,
        {"type": "yarn"} | YARN,
        {"rope_type": "yarn", "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3, "truncate": False}
        | YARN,
        {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5} | YARN,
    ],
)
@pytest.mark.parametrize("spelling", ["older", "newer"])
def test_rope_scaling_in_either_spelling(edited, scaling, spelling):
    if spelling == "older":
        folder = edited("llama", drop=["rope_parameters", "head_dim"], rope_theta=500, rope_scaling=scaling)
    else:
        folder = edited("llama", rope_parameters={"rope_theta": 500.0} | (scaling or {}))
    assert_equals_transformers(folder)


def test_yarn_by_override_keeps_the_base_and_stretches_the_context(edited):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    folder = edited("qwen3", rope_parameters={"rope_theta": 500.0, "rope_type": "default"})
    logits = []
    for key in ("rope_scaling", "rope_parameters"):
        assert spec_of(folder, hf_overrides={key: scaling}).max_model_len == 8192
        logits.append(rank_logits(load_rank(folder, hf_overrides={key: scaling}), PROMPT))
    assert torch.equal(*logits)
    model = transformers_model(edited("qwen3", rope_parameters={"rope_theta": 500.0} | scaling))
    assert_same_logits(logits[0], model(torch.tensor([PROMPT])).logits[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_takes_transformers_default(tmp_path, family):
    from transformers import AutoConfig

    sizes = {"vocab_size": 64, "hidden_size": 4096, "intermediate_size": 8192}
    sizes |= {"num_hidden_layers": 32, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | sizes))
    sparse = spec_of(tmp_path)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    full = spec_of(tmp_path)
    assert sparse.blocks == full.blocks
    for name in ("num_kv_heads", "head_size", "dt_rank", "rms_norm_eps", "rope_parameters", "num_experts"):
        assert getattr(sparse.architecture, name) == getattr(full.architecture, name), name
    for name in ("tie_word_embeddings", "max_position_embeddings", "num_experts_per_tok", "mamba_d_state"):
        assert getattr(sparse.architecture, name) == getattr(full.architecture, name), name


def test_flat_config_of_the_first_vision_models(tiny, edited):
    text = {
        key: value for key, value in CONFIGS["qwen2_vl"]["text_config"].items() if key != "rope_parameters"
    }
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    folder = edited(
        "qwen2_vl", drop=["text_config"], sliding_window=8, use_sliding_window=False, **text | rope
    )
    assert spec_of(folder).architecture.rope_parameters.mrope_section == (2, 3, 3)
    assert_equals_transformers(folder, tiny("qwen2_vl"))


@pytest.mark.parametrize("family", ["mixtral", "jamba", "qwen2_5_vl"])
def test_shards_with_transformers_newer_tensor_names(tiny, tmp_path, family):
    options = {"max_shard_size": "200KB", "save_original_format": False}
    folder = tiny_checkpoint(family, tmp_path, save_options=options)
    assert len(list(folder.glob("*.safetensors"))) > 2
    (folder / "consolidated.safetensors").write_text("another layout, which the index does not name")
    assert_equals_transformers(folder, tiny(family))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()},
        lambda w: {name.replace("model.embed_tokens", "lm_head"): value for name, value in w.items()},
        lambda w: {name.removeprefix("model."): value for name, value in w.items()},
        lambda w: w | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    ],
    ids=["both saved", "only the head saved", "no prefix", "frequencies saved"],
)
def test_tied_head_is_one_matrix_however_it_was_saved(tiny, edited, change):
    folder = edit_weights(edited("llama"), change)
    vocabulary = load_rank(folder).vocabulary
    assert vocabulary.head is vocabulary.table
    assert_equals_transformers(folder, tiny("llama"))


def test_head_that_differs_is_used_though_the_config_ties_it(edited):
    assert_equals_transformers(edited("mistral", tie_word_embeddings=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_stored_in_half_precision(edited, dtype):
    assert_equals_transformers(
        edit_weights(edited("jamba"), lambda w: {n: v.to(dtype) for n, v in w.items()})
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_by_a_windows_editor(tiny, edited, encoding):
    path = edited("llama") / "config.json"
    path.write_text(path.read_text().replace(", ", ",\r\n"), encoding)
    assert spec_of(path.parent).architecture == spec_of(tiny("llama")).architecture


@pytest.mark.parametrize(
    ("published", "device", "expected"),
    [
        ({"torch_dtype": "float16"}, "cuda", torch.float16),
        ({"dtype": "float16"}, "cuda", torch.float16),
        ({"dtype": "float32"}, "cuda", torch.bfloat16),
        ({"dtype": "float16"}, "cpu", torch.bfloat16),
    ],
)
def test_automatic_dtype(edited, published, device, expected):
    assert spec_of(edited("llama", drop=["dtype"], **published), device=device).dtype == expected


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized.*awq"),
        (
            "llama",
            {"model_type": "rowboat", "auto_map": {"AutoConfig": "own.Config"}},
            "'rowboat' is unknown",
        ),
        ("llama", {"model_type": None}, "no model_type"),
        ("llama", {"model_type": "t5"}, "'t5' is not a decoder-only"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "longrope"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", {"head_dim": 512}, "head_dim of 512"),
        ("llama", {"intermediate_size": 64}, r"gate_proj.weight has the shape \[112, 96\]"),
        ("llama", {"num_hidden_layers": 3}, "no tensor for layers.2"),
        ("llama", {"tie_word_embeddings": False}, "no tensor for lm_head.weight"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"attention_bias": False}, r"has the tensor layers.0.self_attn.\w+.bias"),
        ("gpt2", {"n_layer": 3}, "lacks transformer.h.2"),
        ("gpt2", {"n_positions": 64}, "lacks transformer.wpe.weight"),
    ],
)
def test_config_that_cannot_be_served_is_refused_by_name(edited, family, changes, named):
    with pytest.raises(StartError, match=named):
        load_rank(edited(family, **changes))


def test_context_past_the_models_limit_is_refused(tiny):
    with pytest.raises(StartError, match="2049 is more than the model's limit of 2048"):
        spec_of(tiny("llama"), max_model_len=2049)


def test_quantized_tensors_are_refused_though_the_config_is_silent(edited):
    folder = edit_weights(edited("llama"), lambda w: {n: v.to(torch.float8_e4m3fn) for n, v in w.items()})
    with pytest.raises(StartError, match="F8_E4M3"):
        load_rank(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "model.safetensors is cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "convert pytorch_model.bin"),
    ],
)
def test_damaged_weights_are_named(edited, family, damage, named):
    folder = edited(family)
    damage(folder / "model.safetensors")
    with pytest.raises(StartError, match=named):
        load_rank(folder)


@pytest.mark.parametrize(
    ("shard", "named"),
    [("model-00002.safetensors", "00002.safetensors is missing"), ("../x", "in its folder")],
)
def test_index_that_names_no_file_of_the_folder_is_refused(edited, shard, named):
    folder = edited("llama")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"norm.weight": shard}}))
    with pytest.raises(StartError, match=named):
        fetch(EngineConfig(model=str(folder)))


def test_fingerprint_tells_fine_tunes_apart_but_not_copies(tiny, edited):
    def fingerprint(folder):
        return fetch(EngineConfig(model=str(folder))).fingerprint

    copy = edit_weights(edited("llama"), lambda w: w)
    assert fingerprint(copy) == fingerprint(tiny("llama"))
    tuned = edit_weights(copy, lambda w: {n: v + 1e-3 if "v_proj" in n else v for n, v in w.items()})
    assert fingerprint(tuned) != fingerprint(tiny("llama"))
