"""Finds a checkpoint's files, in a folder or on the hub. Imports neither torch nor transformers."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
FINGERPRINT_SAMPLES = 32


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    tokenizer_folder: str
    commit: str | None  # None for a folder
    fingerprint: str  # equal for copies of one checkpoint, wherever they came from


def pin(config: EngineConfig) -> str | None:
    """The hub commit that `config` names now, or None for a folder. Fails as `fetch` does."""
    if _is_folder(config.model):
        return None
    from oarlock.config.hub import Repository

    return Repository(config.model, config.revision, config.download_dir).commit


def fetch(config: EngineConfig, revision: str | None = None) -> Checkpoint:
    """Downloads what is missing. Raises StartError if no retry can help, and otherwise OSError."""
    with_weights = config.load_format != "dummy"
    if _is_folder(config.model):
        folder, commit = Path(config.model).expanduser().absolute(), None
        read_config(folder, config.hf_overrides)
    else:
        from oarlock.config.hub import Repository

        repository = Repository(config.model, revision or config.revision, config.download_dir)
        folder, commit = repository.download_small_files(), repository.commit
        read_config(folder, config.hf_overrides)  # to refuse a checkpoint before its weights are fetched
        if with_weights:
            repository.download(_weight_names(folder, repository.files))
    tokenizer = config.tokenizer
    tokenizer_folder = (
        folder if tokenizer in (None, config.model) else _fetch_tokenizer(str(tokenizer), config)
    )
    fingerprint = _fingerprint(folder, weight_files(folder) if with_weights else [])
    return Checkpoint(str(folder), str(tokenizer_folder), commit, fingerprint)


def read_config(folder: str | Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """config.json with `overrides` laid over it."""
    config = read_json(Path(folder, "config.json"))
    for key, value in overrides.items():
        section = key in ("text_config", "vision_config", "rope_parameters")
        merges = section and isinstance(value, dict) and isinstance(config.get(key), dict)
        config[key] = config[key] | value if merges else value
    for part in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            if isinstance(part, dict) and (settings := part.get(key)):
                method = settings.get("quant_method", key) if isinstance(settings, dict) else settings
                raise StartError(f"The checkpoint is quantized ({method!r}); use its unquantized original.")
    if not isinstance(config.get("model_type"), str):
        raise StartError(f"{Path(folder, 'config.json')} names no model_type.")
    return config


def weight_files(folder: Path) -> list[Path]:
    paths = [folder / name for name in _weight_names(folder, os.listdir(folder))]
    for path in paths:
        if not path.is_file():
            raise StartError(f"The checkpoint is incomplete: {path} is missing.")
    return paths


def _weight_names(folder: Path, files: Iterable[str]) -> list[str]:
    """Some repositories hold the same weights twice, so the standard names come first."""
    names = sorted(name for name in files if "/" not in name and not name.startswith("."))
    if WEIGHTS in names:
        return [WEIGHTS]
    if INDEX in names:
        shards = read_json(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(_is_inside(name) for name in shards.values()):
            raise StartError(f"{folder / INDEX} needs a weight_map from tensors to files in its folder.")
        return sorted(set(shards.values()))
    if found := [name for name in names if name.endswith(".safetensors")]:
        return found
    others = [name for name in names if name.endswith((".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack"))]
    hint = f"; convert {others[0]} to that format" if others else ""
    raise StartError(f"The checkpoint in {folder} has no safetensors weights{hint}.")


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _is_folder(name: str) -> bool:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return True
    if os.path.isfile(path):
        raise StartError(f"{name} is a file; name the checkpoint's folder or its hub id.")
    if name.startswith(("/", ".", "~")):
        raise StartError(f"The folder {name} does not exist.")
    return False


def _fetch_tokenizer(name: str, config: EngineConfig) -> Path:
    if _is_folder(name):
        return Path(name).expanduser().absolute()
    from oarlock.config.hub import Repository

    return Repository(name, None, config.download_dir).download_small_files()


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return value


def _fingerprint(folder: Path, weights: list[Path]) -> str:
    """Of the config and of samples of the weights, since fine-tunes of one model differ in nothing else."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for path in weights:
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        try:
            with path.open("rb") as file:
                for sample in range(FINGERPRINT_SAMPLES):
                    digest.update(os.pread(file.fileno(), 4096, size * sample // FINGERPRINT_SAMPLES))
        except PermissionError as error:
            raise StartError(f"Cannot read {path}: {error.strerror}.") from error
    return digest.hexdigest()[:16]
