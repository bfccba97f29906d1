import json
import logging
from pathlib import Path

import pytest

from oarlock.cli.flags import settings_of
from oarlock.cli.serve import GROUPS, parse_settings
from oarlock.config.errors import StartError
from oarlock.config.logs import configure_logging
from oarlock.config.recovery import MemberConfig
from oarlock.config.vllm import IGNORED_OPTIONS, IGNORED_SWITCHES, LIMITED_OPTIONS, REFUSED


def parse(line):
    return parse_settings(line.split())[0]


@pytest.mark.parametrize(
    ("line", "part", "field", "value"),
    [
        ("m -tp 2", "engine", "tensor_parallel_size", 2),
        ("--tensor_parallel_size=4 m", "engine", "tensor_parallel_size", 4),
        ("--model a_b/c_d", "engine", "model", "a_b/c_d"),
        ("m --revision=v_1", "engine", "revision", "v_1"),
        ("m --max-model-len 2k", "engine", "max_model_len", 2000),
        ("m --max-model-len 1.5K", "engine", "max_model_len", 1536),
        ("m --max-model-len -1", "engine", "max_model_len", None),
        ("m --max-model-len auto", "engine", "max_model_len", None),
        ("m --kv-cache-memory-bytes 1G", "engine", "kv_cache_memory_bytes", 1 << 30),
        ("m --dtype half", "engine", "dtype", "float16"),
        ("m --dtype float", "engine", "dtype", "float32"),
        ("m --block-size 32", "engine", "block_size", 32),
        ("m --no-enable-prefix-caching", "engine", "enable_prefix_caching", False),
        ('m --hf-overrides {"rope_theta":5}', "engine", "hf_overrides", {"rope_theta": 5}),
        ("m -tp 2 --nnodes 2 --node-rank 1 --headless --master-addr [::1]", "engine", "master_addr", "::1"),
        ("m --served-model-name a b --port 9", "server", "served_model_name", ["a", "b"]),
        ('m --allowed-origins ["*"]', "server", "allowed_origins", ["*"]),
        ("m --frozen-timeout 1.5", "recovery", "frozen_timeout", 1.5),
        ("m --restart-policy RecreateGroup", "recovery", "restart_policy", "RecreateGroup"),
        ("m --log-level DEBUG", "member", "log_level", "debug"),
    ],
)
def test_spellings(line, part, field, value):
    assert getattr(getattr(parse(line), part), field) == value


@pytest.mark.parametrize(
    ("line", "sentence"),
    [
        ("", "Name a model"),
        ("a --model b", "Two models are named"),
        ("a b", "b belongs to no flag"),
        ("m -tp two", "--tensor-parallel-size takes a whole number that is at least 1, not 'two'."),
        ("m --port 70000", "at most 65535"),
        ("m --port", "--port: expected one argument."),
        ("m --dtype int8", "--dtype takes one of auto, "),
        ("m --frozen-timeout nan", "--frozen-timeout takes a number"),
        ("m --shutdown-timeout inf", "--shutdown-timeout takes a number"),
        ("m --hf-overrides {", "--hf-overrides takes a JSON object"),
        ("m --revision \udcff", "--revision takes text"),
        ("m -tp 3 --nnodes 2", "must be a multiple of --nnodes 2"),
        ("m --headless", "--node-rank above 0"),
        ("m --max-model-length 5", "did you mean --max-model-len?"),
        ("m --quantization awq", "--quantization awq is not supported"),
        ("m -pp 2", "--pipeline-parallel-size 2 is not supported; only 1 is."),
        ("m --kv-cache-dtype fp8", "--kv-cache-dtype fp8 is not supported"),
        ("m --enable-lora", "--enable-lora is not supported"),
        ("m -tp 2 --nnodes 2 --master-addr 192.0.2.1", "Set OARLOCK_GROUP_SECRET"),
    ],
)
def test_a_bad_flag_is_named(line, sentence, monkeypatch):
    monkeypatch.delenv("OARLOCK_GROUP_SECRET", raising=False)
    with pytest.raises(StartError) as caught:
        parse(line)
    assert sentence in str(caught.value)


def test_flags_that_change_no_answer_are_accepted():
    line = "m --swap-space 4 --disable-log-requests --no-enable-chunked-prefill -pp 1 --kv-cache-dtype auto"
    settings, ignored = parse_settings(line.split())
    assert ignored == ["--swap-space", "--disable-log-requests", "--enable-chunked-prefill"]
    assert settings.engine == parse("m").engine


def test_a_key_flag_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-env\n")
    assert parse("m").server.api_key == ["from-env"]
    assert parse("m --api-key a b").server.api_key == ["a", "b"]


def test_every_flag_is_documented():
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    flags = [setting.flag for struct in GROUPS.values() for setting in settings_of(struct)]
    flags += [*IGNORED_OPTIONS, *IGNORED_SWITCHES, *LIMITED_OPTIONS, *REFUSED]
    assert [flag for flag in flags if f"`{flag}`" not in page] == []


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logged_text_cannot_forge_a_line(log_format, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging(MemberConfig(log_format=log_format), "api")
    logging.captureWarnings(False)
    logging.getLogger("oarlock.test").info("id %s", "a\nERROR \x1b[2Jb")
    [line] = capsys.readouterr().err.splitlines()
    assert "\x1b" not in line
    if log_format == "json":
        assert json.loads(line)["message"] == "id a\nERROR \x1b[2Jb"
