"""Imports all that a rank needs, once, so that a new rank costs a fork.

It runs no op and starts no thread, ZMQ context or CUDA: none of those survives a fork.
"""

import gc
import os
import socket
import time
import traceback
from typing import NoReturn

import msgspec

from oarlock.config.errors import StartError
from oarlock.config.recovery import MemberConfig
from oarlock.group.children import ChildLaunch, Preload, begin_child, die_with_parent, report
from oarlock.group.messages import Fault
from oarlock.group.record import RankRecord
from oarlock.messages.launch import RankLaunch

_MAX_REQUEST_BYTES = 1 << 18


def main() -> None:
    launch, channel = begin_child("fork server")
    gc.disable()  # imports make little garbage, and looking for it slows them
    try:
        _serve(launch, channel)
    except StartError as error:
        report(channel, Fault("Refused", str(error)))
    except ImportError as error:
        report(channel, Fault("Refused", f"The engine is not fully installed: {error}."))


def _serve(launch: ChildLaunch, channel: socket.socket) -> NoReturn:
    from oarlock.core import rank, wrapper  # noqa: F401
    from oarlock.models import load

    rank.preload(launch.engine)
    supervisor_pid = os.getppid()
    while True:
        request, fds, _, _ = socket.recv_fds(channel, _MAX_REQUEST_BYTES, maxfds=4)
        if not request:
            os._exit(0)
        if not fds:
            wanted = msgspec.json.decode(request, type=Preload)
            load.preload(wanted.checkpoint, launch.engine)
            gc.freeze()  # or a collection in a rank would copy every page that it shares with this process
            gc.enable()
            report(channel, wanted)
            continue
        if (go_between := os.fork()) == 0:
            channel.close()
            _fork_rank(msgspec.json.decode(request, type=RankLaunch), launch.member, fds, supervisor_pid)
        os.waitpid(go_between, 0)
        for fd in fds:
            os.close(fd)


def _fork_rank(launch: RankLaunch, member: MemberConfig, fds: list[int], supervisor_pid: int) -> NoReturn:
    """Forks once more and exits. The supervisor adopts the orphan, so it alone kills and reaps ranks."""
    from oarlock.core.wrapper import run_watched

    try:
        for fd in fds:
            os.set_inheritable(fd, False)
        record_fd, channel_fd, stack_fd, shard_fd = fds
        record = RankRecord(record_fd)
        go_between = os.getpid()
        pid = os.fork()
        record.set_pid(pid or os.getpid())
        if pid == 0:
            while os.getppid() == go_between:
                time.sleep(0.001)
            die_with_parent(supervisor_pid)
            os.setpgid(0, 0)
            launch = msgspec.structs.replace(launch, shard_path=f"/proc/self/fd/{shard_fd}")
            run_watched(launch, member, record, socket.socket(fileno=channel_fd), stack_fd)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
