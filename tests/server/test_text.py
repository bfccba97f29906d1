"""Tokenizing, templates and detokenizing, against transformers and tokenizers."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.config.errors import StartError
from oarlock.config.server import ServerConfig
from oarlock.server.admission.defaults import read_defaults
from oarlock.server.helpers import pool
from oarlock.server.text.stream import TextOptions, TextStream
from oarlock.server.text.template import Conversation, render
from oarlock.server.text.tokenizer import Tokenizer, TokenizerSource
from oarlock.server.text.work import TextWork
from support.api import SMOLLM

SEEDED = settings(max_examples=200, derandomize=True, deadline=None)
TEMPLATE = """{{ bos_token }}
{% if tools %}
    {{ tools | tojson(indent=1) }}
{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% generation %}[{{ message.role }}] {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
"""


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "merges.txt"], ignore_patterns=["*/*"])


@pytest.fixture(scope="module")
def byte_level(folder):
    return Tokenizer.load(folder)


@pytest.fixture(scope="module")
def theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def sentencepiece():
    """Built as Llama 2's and Mistral's are."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a"]
    vocabulary = {name: id for id, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return Tokenizer(TokenizerSource(backend.to_str(), {}, {}))


def pieces(tokenizer, ids, stop=()):
    stream, found = TextStream(tokenizer, TextOptions(stop=sorted(stop))), []
    for place, id in enumerate(ids, 1):
        found.append(stream.push(id, place == len(ids), True))
        if stream.matched_stop:
            break
    return found


def test_every_token_is_spelled_as_the_tokenizer_decodes_it(byte_level, theirs):
    ids = range(len(theirs))
    assert list(map(byte_level.token_text, ids)) == theirs.backend_tokenizer.decode_batch(
        [[id] for id in ids], skip_special_tokens=False
    )
    assert byte_level.token_bytes(len(theirs)) == b""


@SEEDED
@given(st.text("ab é🦉龘\n\ufffd") | st.text())
def test_pieces_join_to_the_text_and_never_break_a_character(byte_level, sentencepiece, theirs, text):
    ids = byte_level.encode(text, True)
    assert ids == theirs.encode(text)
    assert "".join(pieces(byte_level, ids)) == byte_level.decode(ids)
    assert "".join(pieces(sentencepiece, sentencepiece.encode(text, False))) == text.replace("▁", " ")


def test_only_bytes_that_never_complete_become_replacement_characters(byte_level):
    ids = byte_level.encode("🦉龘🦉龘", False)
    for length in range(1, len(ids) + 1):
        text = "".join(pieces(byte_level, ids[:length]))
        assert text == byte_level.decode(ids[:length])
        assert "🦉龘🦉龘".startswith(text.removesuffix("\ufffd"))


@SEEDED
@given(
    st.text("ab é", max_size=30), st.lists(st.text("ab é", min_size=1, max_size=5), min_size=1, max_size=3)
)
def test_text_ends_before_the_first_stop_string_however_tokens_split_it(byte_level, text, stop):
    matches = [(text.index(s) + len(s), text.index(s)) for s in stop if s in text]
    expected = text[: min(matches)[1]] if matches else text
    assert "".join(pieces(byte_level, byte_level.encode(text, False), stop)) == expected


def test_text_is_held_only_while_it_could_start_a_stop_string(byte_level):
    ids = byte_level.encode("one two three four", False)
    assert pieces(byte_level, ids, ["wo more"]) == ["one", " t", "wo three", " four"]


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["its own", "with every extension"])
def test_templates_render_as_in_transformers(byte_level, theirs, template, continues):
    messages = [{"role": role, "content": f"<{role}> é "} for role in ("system", "user", "assistant")]
    variables = {"tools": [{"z": "<é>", "a": 1}], "add_generation_prompt": not continues}
    source = template or byte_level.source.chat_templates["default"]
    ours = render(Conversation(source, messages, byte_level.source.special_tokens | variables, continues))
    assert ours == theirs.apply_chat_template(
        messages, chat_template=template, tokenize=False, continue_final_message=continues, **variables
    )


def test_a_folder_without_a_tokenizer_ends_the_start(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes(Path(tiny, "config.json").read_bytes())
    with pytest.raises(StartError, match=r"tokenizer in .* cannot be loaded"):
        Tokenizer.load(str(tmp_path))


def test_a_processors_template_is_found(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jinja"))
    (tmp_path / "chat_template.json").write_text('{"chat_template": "with images"}')
    assert Tokenizer.load(str(tmp_path)).source.chat_templates == {"default": "with images"}


def test_defaults_come_from_the_generation_config_unless_it_is_ignored(tmp_path):
    own = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [7, 8], "max_new_tokens": 99}
    (tmp_path / "generation_config.json").write_text(json.dumps(own), encoding="utf-8-sig")

    def read(**flags):
        defaults = read_defaults(str(tmp_path), ServerConfig(**flags), 2)
        sampling = [defaults.sampling[name] for name in ("temperature", "top_k", "top_p")]
        return sampling, defaults.max_tokens, defaults.max_tokens_cap, defaults.end_token_ids

    assert read() == ([0.6, 20, 1], 99, None, [2, 7, 8])
    assert read(generation_config="vllm") == ([1, 0, 1], None, None, [2, 7, 8])
    assert read(override_generation_config={"max_new_tokens": 5}) == ([0.6, 20, 1], 5, 5, [2, 7, 8])
    with pytest.raises(StartError, match="top_p"):
        read(override_generation_config={"top_p": 7})


def test_large_texts_that_each_fit_the_helpers_memory_are_all_tokenized(byte_level, monkeypatch):
    monkeypatch.setattr(pool, "free_memory_bytes", lambda: 1500 << 20)

    async def tokenize():
        work = TextWork(byte_level)
        try:
            return await asyncio.gather(
                *(work.encode(["river " * 100_000], False, "prompt") for _ in range(4))
            )
        finally:
            work.close()

    assert [len(tokens) for [tokens] in asyncio.run(tokenize())] == [100_001] * 4
