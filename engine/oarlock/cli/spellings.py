"""vLLM's other ways to give flags: underscores, `--flag.key value`, and a YAML file."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import yaml

from oarlock.config.errors import StartError


def with_dashes(words: Sequence[str]) -> list[str]:
    """The keys after a dot are JSON's, and keep their underscores."""
    spelled = []
    for word in words:
        name = word.partition("=")[0].partition(".")[0] if word.startswith("--") else ""
        spelled.append(name.replace("_", "-") + word.removeprefix(name))
    return spelled


def join_dotted(words: Sequence[str]) -> list[str]:
    """`--flag.a.b 1 --flag.c=x` becomes `--flag={"a": {"b": 1}, "c": "x"}`."""
    plain, objects, rest = [], dict[str, Any](), iter(words)
    for word in rest:
        name, sign, text = word.partition("=")
        if not name.startswith(("--", "-cc.")) or "." not in name:
            plain.append(word)
            continue
        value = text if sign else next(rest, "--")
        if value.startswith("--"):
            raise StartError(f"{name} needs a value.")
        *parents, key = name.split(".")
        target = objects
        for parent in parents:
            if not isinstance(target := target.setdefault(parent, {}), dict):
                raise StartError(f"{name} conflicts with the value that `{parent}` was given.")
        with contextlib.suppress(ValueError):  # or else it is text
            value = json.loads(value)
        target[key] = value
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def words_of_file(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:  # given a file, YAML's errors quote no line, which may hold a key
            typed = yaml.safe_load(file) or {}
            file.seek(0)
            written = yaml.load(file, yaml.BaseLoader)  # a name such as 3.10, or the key 0123, is no number
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartError(f"It cannot be read: {' '.join(str(error).split())}.") from None
    if not isinstance(typed, dict):
        raise StartError("It must map the names of flags to their values, as in `port: 8000`.")
    words = []
    for name, value in typed.items():
        if name == "config":
            raise StartError("It cannot name another file in `config`.")
        if value in (None, []) and name in ("api-key", "api_key"):
            raise StartError(f"`{name}` has no value, which would leave the API open.")
        if isinstance(value, bool) and "." not in str(name):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value not in (None, []):
            value = value if isinstance(value, dict | bool) else written.get(name, value)
            words.append(f"--{name}={value if isinstance(value, str) else json.dumps(value, default=str)}")
    return words
