"""What a checkpoint and the flags say about requests that leave a field unset."""

import json
from pathlib import Path
from typing import Any

from msgspec import Struct

from oarlock.config.errors import StartError
from oarlock.config.server import ServerConfig
from oarlock.server.admission.bodies import GenerationBody
from oarlock.server.admission.decoding import read_body
from oarlock.server.errors import BadRequest

NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class Defaults(Struct, frozen=True, kw_only=True):
    sampling: dict[str, Any]  # a value for each name of NEUTRAL_SAMPLING
    max_tokens: int | None
    max_tokens_cap: int | None  # the administrator's, which requests cannot raise
    end_token_ids: list[int]


def read_defaults(checkpoint: str, config: ServerConfig, eos_token_id: int | None) -> Defaults:
    models_own = _read_json(Path(checkpoint, "generation_config.json"))
    chosen = config.override_generation_config
    if config.generation_config not in ("auto", "vllm"):
        path = Path(config.generation_config, "generation_config.json")
        if not path.is_file():
            raise StartError(f"--generation-config must be auto, vllm or a folder, but there is no {path}.")
        chosen = _read_json(path) | chosen
    settings = (models_own if config.generation_config == "auto" else {}) | chosen

    ends = (_read_json(Path(checkpoint, "config.json")) | models_own | chosen).get("eos_token_id")
    fields = {name: settings.get(name) for name in NEUTRAL_SAMPLING} | {
        "max_tokens": settings.get("max_new_tokens"),
        "stop_token_ids": ends if isinstance(ends, list | None) else [ends],
    }
    try:
        body = read_body(fields, GenerationBody)
    except BadRequest as error:
        raise StartError(f"The generation config is not valid: {error.message}") from None
    return Defaults(
        sampling=NEUTRAL_SAMPLING | sampling_set_in(body),
        max_tokens=body.max_tokens or None,
        max_tokens_cap=body.max_tokens if chosen.get("max_new_tokens") else None,
        end_token_ids=sorted(id for id in {*body.stop_token_ids, eos_token_id} if id is not None),
    )


def sampling_set_in(body: GenerationBody) -> dict[str, Any]:
    return {name: value for name in NEUTRAL_SAMPLING if (value := getattr(body, name)) is not None}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartError(f"{path} cannot be read: {error}.") from None
