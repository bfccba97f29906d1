"""From the keyword arguments of `LLM` to the settings that `oarlock serve` takes as flags."""

import sys
from typing import Any, TypeVar

import msgspec

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.recovery import MemberConfig, RecoveryConfig
from oarlock.config.server import ServerConfig
from oarlock.config.vllm import IGNORED_OPTIONS, IGNORED_SWITCHES, LIMITED_OPTIONS, REFUSED, check_vllm_flags

Config = TypeVar("Config", bound=msgspec.Struct)

# The only client is the caller, whose memory and templates are its own affair.
_DEFAULTS: dict[str, Any] = {
    "max_num_queued_reqs": sys.maxsize,
    "max_journal_bytes": sys.maxsize,
    "trust_request_chat_template": True,
}
_DTYPES = {"half": "float16", "float": "float32"}


def read_settings(
    arguments: dict[str, Any],
) -> tuple[EngineConfig, ServerConfig, RecoveryConfig, MemberConfig]:
    given = _DEFAULTS | {name: value for name, value in arguments.items() if value is not None}
    for name in ("model", "tokenizer", "download_dir", "chat_template", "dtype"):  # paths, and torch's dtypes
        if name in given:
            given[name] = str(given[name])
    if isinstance(given.get("served_model_name"), str):
        given["served_model_name"] = [given["served_model_name"]]
    if "dtype" in given:
        dtype = given["dtype"].removeprefix("torch.")
        given["dtype"] = _DTYPES.get(dtype, dtype)
    if given.get("max_model_len") in (-1, "auto"):
        del given["max_model_len"]

    def take(kind: type[Config]) -> Config:
        try:
            return msgspec.convert(
                {name: given.pop(name) for name in kind.__struct_fields__ if name in given},
                kind,
                strict=False,
            )
        except msgspec.ValidationError as error:
            raise StartError(str(error).replace("`$.", "`")) from None

    settings = take(EngineConfig), take(ServerConfig), take(RecoveryConfig), take(MemberConfig)
    flags = {"--" + name.replace("_", "-"): value for name, value in given.items()}
    for name, flag in zip(given, flags, strict=True):
        if flag not in (*IGNORED_SWITCHES, *IGNORED_OPTIONS, *LIMITED_OPTIONS, *REFUSED):
            raise StartError(f"LLM has no argument `{name}`.")
    check_vllm_flags({flag: str(value) for flag, value in flags.items() if value is not False})
    return settings
