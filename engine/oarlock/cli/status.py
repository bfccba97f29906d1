"""`oarlock status`: a group's ranks as a table."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import httpx
import msgspec

from oarlock.cli.flags import Parser
from oarlock.config.errors import StartError
from oarlock.config.logs import printable
from oarlock.group.messages import Failure, Status

_TIMEOUT_S = 5
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def show_status(words: Sequence[str]) -> int:
    """Exits 0 if the group is Ready, and 1 if it is not or does not answer."""
    parser = Parser(prog="oarlock status", allow_abbrev=False)
    parser.add_argument("url", metavar="URL", help="A member's probe port, such as http://localhost:8001.")
    parser.add_argument("--watch", "-w", action="store_true", help="Keep the table up to date.")
    args = parser.parse_args(words)
    url = (args.url if "://" in args.url else f"http://{args.url}").rstrip("/").removesuffix("/status")
    shown = ""
    while True:
        try:
            for status in _read(url, args.watch):
                if not args.watch:
                    print(render(status))
                    return int(status.phase != "Ready")
                shown = _redraw(render(status), shown)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
            raise StartError(f"{args.url} is not an HTTP address: {error}") from None
        except (httpx.HTTPStatusError, msgspec.DecodeError):
            raise StartError(f"{url} is not a probe port, which by default is the API's port + 1.") from None
        except httpx.TransportError as error:
            problem = printable(f"{url} does not answer: {error}.")
            if not args.watch:
                print(f"oarlock: {problem}", file=sys.stderr)
                return 1
            shown = _redraw(problem, shown)
        time.sleep(1)


def render(status: Status) -> str:
    facts = [status.phase, f"epoch {status.epoch}", f"restarts {status.restarts}"]
    if status.transport:
        facts.append(f"transport {status.transport}")
    lines = ["  ".join(facts), *filter(None, [status.message])]
    if status.ranks:
        rows = [(r.rank, r.node_rank, r.host, r.pid, r.step, f"{r.heartbeat_age:.1f}s") for r in status.ranks]
        lines += ["", *_table(("RANK", "NODE", "HOST", "PID", "STEP", "HEARTBEAT"), rows)]
    if status.failures:
        header = ("FAILED (UTC)", "EPOCH", "RANK", "REASON", "RECOVERED", "MESSAGE")
        lines += ["", *_table(header, [_failure_row(failure) for failure in status.failures])]
    return "\n".join(map(printable, lines))


def _read(url: str, watch: bool) -> Iterator[Status]:
    with httpx.stream(
        "GET", f"{url}/status", params={"watch": 1} if watch else {}, timeout=_TIMEOUT_S
    ) as reply:
        for line in reply.raise_for_status().iter_lines():
            yield msgspec.json.decode(line, type=Status)


def _redraw(text: str, shown: str) -> str:
    if text != shown:
        print(f"{_CLEAR_SCREEN}{text}" if sys.stdout.isatty() else f"{text}\n", flush=True)
    return text


def _failure_row(failure: Failure) -> tuple[object, ...]:
    when = datetime.fromtimestamp(failure.time, UTC).strftime("%Y-%m-%d %H:%M:%S")
    recovered = "-" if failure.recovered_in is None else f"{failure.recovered_in:.1f}s"
    rank = "-" if failure.rank is None else failure.rank
    return when, failure.epoch, rank, failure.reason, recovered, failure.message


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
