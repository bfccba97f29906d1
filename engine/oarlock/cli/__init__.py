"""The `oarlock` command."""

import os
import signal
import sys
from collections.abc import Sequence

from oarlock.config.errors import StartError

_USAGE = """\
usage: oarlock serve MODEL [flags]    serve a model, alone or as a member of a group
       oarlock status URL [--watch]   show a group's ranks
       oarlock --version

Each command takes --help."""


def main() -> None:
    try:
        from oarlock.config.logs import printable
        from oarlock.group.messages import REFUSED
    except ModuleNotFoundError as error:
        sys.exit(f"oarlock: {error}; install oarlock[engine].")
    try:
        code = _run(sys.argv[1:])
    except StartError as error:
        print(f"oarlock: {printable(str(error))}", file=sys.stderr)
        code = REFUSED
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        os._exit(0)
    sys.exit(code)


def _run(words: Sequence[str]) -> int:
    match words:
        case ["serve", *rest]:
            # PID 1 would lose a SIGTERM that came before the supervisor has its handler.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            from oarlock.cli.serve import serve

            return serve(rest)
        case ["status", *rest]:
            from oarlock.cli.status import show_status

            return show_status(rest)
        case ["--version" | "-v"]:
            from importlib.metadata import version

            print(version("oarlock"))
        case [] | ["--help" | "-h"]:
            print(_USAGE)
        case _:
            raise StartError(f"There is no command {words[0]}; the commands are serve and status.")
    return 0
