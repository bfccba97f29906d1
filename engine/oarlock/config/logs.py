"""Logging, set up in the same way by every process of the engine."""

import json
import logging
import re
from datetime import UTC, datetime

from oarlock.config.recovery import MemberConfig

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def configure_logging(config: MemberConfig, process: str) -> None:
    """Logs to stderr. A record's `extra={"detail": text}` is a block of lines, such as a traceback."""
    handler = logging.StreamHandler()
    handler.setFormatter((_JsonFormatter if config.log_format == "json" else _TextFormatter)(process))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("oarlock").setLevel(config.log_level.upper())
    logging.captureWarnings(True)


def printable(text: str) -> str:
    """Text from elsewhere can neither forge a line nor steer a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self.process = process

    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname,
            "process": self.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        detail = self.formatException(record.exc_info) if record.exc_info else getattr(record, "detail", "")
        return fields | {"detail": detail} if detail else fields


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record))


class _TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        head = "{time} {level} [{process}] {message}".format_map(fields)
        return "\n    ".join(map(printable, [head, *fields.get("detail", "").splitlines()]))
