"""`oarlock serve`."""

import argparse
import difflib
import logging
import os
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from oarlock.cli.flags import Parser, add_flags, add_vllm_flags, read_values
from oarlock.cli.spellings import join_dotted, with_dashes, words_of_file
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.logs import configure_logging
from oarlock.config.recovery import MemberConfig, RecoveryConfig
from oarlock.config.server import ServerConfig
from oarlock.config.vllm import check_vllm_flags
from oarlock.supervisor.loop import supervise, write_termination_log
from oarlock.supervisor.settings import Settings

logger = logging.getLogger(__name__)

GROUPS: dict[str, type[Struct]] = {
    "model and ranks": EngineConfig,
    "API": ServerConfig,
    "recovery": RecoveryConfig,
    "member": MemberConfig,
}


def serve(words: Sequence[str]) -> int:
    try:
        settings, ignored = parse_settings(words)
        configure_logging(settings.member, "supervisor")
        if ignored:
            logger.info("These flags of vLLM's have no effect here: %s.", ", ".join(ignored))
        return supervise(settings)
    except StartError as error:
        # The other flags may be what is wrong.
        parser = Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("--termination-log", nargs="?")
        write_termination_log(parser.parse_known_args(with_dashes(words))[0].termination_log, str(error))
        raise


def parse_settings(words: Sequence[str]) -> tuple[Settings, list[str]]:
    """Also returns the flags that have no effect."""
    given = _read_flags(words)
    if "config" in given:
        try:
            given = _read_flags(words_of_file(given["config"])) | given
        except StartError as error:
            raise StartError(f"--config {given['config']}: {error}") from None
    if "model" not in given:
        raise StartError("Name a model right after `oarlock serve`: a hub id or a folder.")
    ignored = check_vllm_flags(given)
    if key := os.environ.get("OARLOCK_API_KEY") or os.environ.get("VLLM_API_KEY"):
        given.setdefault("api_key", [key.strip()])
    if (level := os.environ.get("VLLM_LOGGING_LEVEL", "").lower()) in ("debug", "info", "warning", "error"):
        given.setdefault("log_level", level)
    for name in ("host", "master_addr"):
        if name in given:
            given[name] = given[name].strip("[]")
    engine = EngineConfig(**read_values(EngineConfig, given))
    if given.get("headless") and engine.node_rank == 0:
        raise StartError("--headless needs a --node-rank above 0: node rank 0 serves the API.")
    recovery = RecoveryConfig(**read_values(RecoveryConfig, given))
    member = MemberConfig(**read_values(MemberConfig, given))
    return Settings.create(
        engine, recovery, member, ServerConfig(**read_values(ServerConfig, given))
    ), ignored


def _build_parser() -> Parser:
    parser = Parser(
        prog="oarlock serve",
        usage="%(prog)s MODEL [flags]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("MODEL", nargs="?", default=None, help="A hub id or a folder.")
    parser.add_argument("--config", metavar="FILE", help="Flags in YAML. Those given here win.")
    parser.add_argument(
        "--headless", action=argparse.BooleanOptionalAction, help="Implied by a --node-rank above 0."
    )
    for title, struct in GROUPS.items():
        add_flags(parser, title, struct)
    add_vllm_flags(parser)
    return parser


def _read_flags(words: Sequence[str]) -> dict[str, Any]:
    parser = _build_parser()
    namespace, unknown = parser.parse_known_args(join_dotted(with_dashes(words)))
    given = vars(namespace)
    model = given.pop("MODEL")
    if model and model.startswith("--"):  # argparse takes an unknown flag for a value if it holds a space
        unknown.append(model)
    if unknown:
        _refuse_unknown(unknown, parser)
    if model is not None and given.setdefault("model", model) != model:
        raise StartError(f"Two models are named: {model} and {given['model']}.")
    return given


def _refuse_unknown(unknown: list[str], parser: Parser) -> None:
    flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
    if flag is None:
        raise StartError(f"{unknown[0]} belongs to no flag, and a model is already named.")
    close = difflib.get_close_matches(flag, parser._option_string_actions, n=1, cutoff=0.85)
    advice = f"did you mean {close[0]}?" if close else "`oarlock serve --help` lists those that are."
    raise StartError(f"{flag} is not a supported flag; {advice}")
