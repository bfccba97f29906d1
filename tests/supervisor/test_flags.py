import json
import logging
import subprocess
import sys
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
        ("m --limit_mm_per_prompt.image 2", "server", "limit_mm_per_prompt", {"image": 2}),
        (
            "--hf-overrides.a_b.c=yarn m --hf-overrides.a_b.d 0.5",
            "engine",
            "hf_overrides",
            {"a_b": {"c": "yarn", "d": 0.5}},
        ),
        ("m -O3 -cc.mode=3 --no-enable-lora --revision=v1.2", "engine", "revision", "v1.2"),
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
        ("m --hf-overrides.a --port 9", "--hf-overrides.a needs a value."),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "--hf-overrides.a.b conflicts"),
        ("m --config absent.yaml", "--config absent.yaml: It cannot be read: [Errno 2]"),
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


CONFIG = """\
# As vLLM's users write it.
model: org/from-file
port: 9000
tensor_parallel_size: 2
max-model-len: 8k
served-model-name: [3.10, on]
api-key: 0123
enforce-eager: yes
enable-prefix-caching: false
enable-lora: false
headless: false
quantization: null
allowed-origins: []
chat-template: |
  {{ messages }} é
default-chat-template-kwargs:
  enable_thinking: false
hf-overrides: '{"rope_theta": 5}'
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_means_what_its_flags_would(tmp_path, encoding):
    (tmp_path / "config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    line = "org/from-file --port 9000 -tp 2 --max-model-len 8000 --served-model-name 3.10 on --api-key 0123"
    line += ' --enforce-eager --no-enable-prefix-caching --hf-overrides {"rope_theta":5}'
    line += ' --default-chat-template-kwargs {"enable_thinking":false}'
    expected, _ = parse_settings([*line.split(), "--chat-template", "{{ messages }} é\n"])
    settings = parse(f"--config {tmp_path}/config.yaml")
    assert (settings.engine, settings.server) == (expected.engine, expected.server)


def test_the_command_line_wins_over_a_config_file(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    settings = parse(f"m -tp 1 --config={tmp_path}/config.yaml --api-key new --enable-prefix-caching")
    engine, server = settings.engine, settings.server
    assert (engine.model, engine.tensor_parallel_size, engine.enable_prefix_caching) == ("m", 1, True)
    assert (server.api_key, server.port) == (["new"], 9000)


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("max model len: 5", "--max model len is not a supported flag"),
        ("hf-overides: {a: 1}", "did you mean --hf-overrides?"),
        ("enable-prefix-cachng: false", "did you mean --no-enable-prefix-caching?"),
        ("enable-lora: true", "--enable-lora is not supported"),
        ("port: many", "--port takes a whole number"),
        ("api-key:", "would leave the API open"),
        ("config: other.yaml", "cannot name another file"),
        ("- --port\n- 9000", "must map the names of flags"),
        ("port: 1\napi-key: secret: x", "line 2"),
    ],
)
def test_a_fault_in_a_config_file_is_named(tmp_path, text, sentence):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(StartError) as caught:
        parse(f"m --config {tmp_path}/config.yaml")
    assert sentence in str(caught.value) and "secret" not in str(caught.value)


def test_a_key_flag_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-env\n")
    assert parse("m").server.api_key == ["from-env"]
    assert parse("m --api-key a b").server.api_key == ["a", "b"]


def test_the_command_names_the_extra_that_it_lacks():
    command = [sys.executable, "-S", "-E", "-m", "oarlock.cli", "serve", "m"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2] / "engine", capture_output=True, text=True)
    assert result.stderr == "oarlock: No module named 'msgspec'; install oarlock[engine].\n"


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
