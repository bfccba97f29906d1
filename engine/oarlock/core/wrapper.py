"""Around a rank: its beat, its stack on demand, and the report of how it ended."""

import faulthandler
import signal
import socket
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from oarlock.comm.collectives import CollectiveError
from oarlock.config.errors import StartError
from oarlock.config.logs import configure_logging
from oarlock.config.recovery import MemberConfig
from oarlock.core import rank
from oarlock.group.children import DUMP_SIGNAL, report
from oarlock.group.messages import Fault
from oarlock.group.record import RankRecord
from oarlock.messages.launch import RankLaunch

_BEAT_S = 0.2
_MAX_REPORT_CHARS = 8000


def run_watched(
    launch: RankLaunch, member: MemberConfig, record: RankRecord, channel: socket.socket, stack_fd: int
) -> NoReturn:
    Path("/proc/self/comm").write_text(f"oarlock-rank{launch.rank}")
    configure_logging(member, f"rank {launch.rank}")
    faulthandler.enable(stack_fd)
    faulthandler.register(DUMP_SIGNAL, stack_fd)
    threading.Thread(target=_beat, args=[record], name="beat", daemon=True).start()
    try:
        rank.run_rank(launch, record, lambda ready: report(channel, ready))
    except BaseException as error:
        report(channel, _describe(error))
        # It keeps its sockets open until it is killed, so that its peers report no errors of their own.
        while True:
            signal.pause()


def _beat(record: RankRecord) -> NoReturn:
    Path("/proc/thread-self/comm").write_text("oarlock-beat")
    while True:
        record.beat()
        time.sleep(_BEAT_S)


def _describe(error: BaseException) -> Fault:
    trace = "".join(traceback.format_exception(error)).encode(errors="replace").decode()
    text = str(error).encode(errors="replace").decode()[:_MAX_REPORT_CHARS]
    if isinstance(error, StartError):
        return Fault("Refused", text)
    headline = type(error).__name__ + "".join(f": {line}" for line in text.splitlines()[:1])
    return Fault(
        "Symptom" if isinstance(error, CollectiveError) else "Raised", headline, trace[-_MAX_REPORT_CHARS:]
    )
