"""The supervisor's one loop. It wakes for a message, a signal or a tick, and waits for nothing else."""

import contextlib
import logging
import signal
import socket
import time
from pathlib import Path

import msgspec
import psutil
import zmq

from oarlock.config.errors import StartError
from oarlock.config.logs import configure_logging
from oarlock.group.children import adopt_orphans
from oarlock.group.messages import DRAINED, FAILED, REFUSED, TICK_S, Ending, Failure, Status
from oarlock.supervisor.following import Following
from oarlock.supervisor.leading import Leading
from oarlock.supervisor.network import listen
from oarlock.supervisor.probes import Probes
from oarlock.supervisor.processes import reap
from oarlock.supervisor.role import Role
from oarlock.supervisor.settings import Settings

logger = logging.getLogger(__name__)

_FAILED_LINGER_S = 3  # for clients to get their errors, and the operator the cause
_FAREWELL_S = 2 * TICK_S  # for the workers to get the last order
_REAP_TIMEOUT_S = 10


def supervise(settings: Settings) -> int:
    """Runs a member to its end, and returns its exit code. A StartError comes before any child is started."""
    configure_logging(settings.member, "supervisor")
    adopt_orphans()
    signals = _catch_signals()
    listener = _listen_for_probes(settings)
    role = Leading(settings) if settings.engine.node_rank == 0 else Following(settings)
    probes = Probes(listener, role.status) if listener else None
    try:
        ending = _run(role, signals, probes, settings)
    finally:
        _kill_children()
    logger.log(logging.ERROR if ending.exit_code else logging.INFO, "%s", ending.message)
    write_termination_log(settings.member.termination_log, _describe_end(ending, role.status))
    return ending.exit_code


def write_termination_log(path: str | None, text: str) -> None:
    try:
        if path:
            Path(path).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        logger.warning("Cannot write the termination log: %s.", error)


def _run(role: Role, signals: socket.socket, probes: Probes | None, settings: Settings) -> Ending:
    next_tick, ended_s = time.monotonic(), 0.0
    while True:
        received = b""
        with contextlib.suppress(BlockingIOError):
            received = signals.recv(4096)
        if signal.SIGINT in received and role.draining:
            role.end(Ending(DRAINED, "Interrupted."))
        if signal.SIGINT in received or signal.SIGTERM in received:
            role.drain()

        # Ticks that were missed are not made up for: whatever held this process may have held the others.
        if ticks := time.monotonic() >= next_tick:
            next_tick = time.monotonic() + TICK_S
        role.turn(reap(), ticks)
        if probes:
            probes.publish(role.status, role.available)
        if role.ending:
            if ended_s >= _linger_s(role.ending, settings):
                return role.ending
            ended_s += TICK_S * ticks

        poller = zmq.Poller()
        for source in (signals.fileno(), *role.fds, role.socket):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        poller.poll(max(0, int(1000 * (next_tick - time.monotonic())) + 1))


def _catch_signals() -> socket.socket:
    """Each signal's number becomes a byte on the socket that is returned."""
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    ours.setblocking(False)
    signal.set_wakeup_fd(theirs.detach(), warn_on_full_buffer=False)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    return ours


def _listen_for_probes(settings: Settings) -> socket.socket | None:
    port, server = settings.member.probe_port, settings.server
    if server is None:
        return listen("127.0.0.1", port, "probe_port") if port else None
    if port == server.port:
        raise StartError(f"--probe-port and --port must differ, but both are {port}.")
    if port or settings.engine.node_rank == 0:
        return listen(server.host, port or server.port + 1, "--probe-port, by default --port + 1")
    try:
        return listen(server.host, server.port + 1, "--probe-port")
    except StartError as error:  # a worker beside its leader, with the same flags
        logger.warning("%s This worker serves no probes.", error)
        return None


def _linger_s(ending: Ending, settings: Settings) -> float:
    if ending.exit_code == FAILED:
        return _FAILED_LINGER_S
    return _FAREWELL_S if settings.engine.nnodes > 1 and settings.engine.node_rank == 0 else 0


def _kill_children() -> None:
    """Their orphans become children in turn."""
    deadline = time.monotonic() + _REAP_TIMEOUT_S
    while (children := psutil.Process().children()) and time.monotonic() < deadline:
        for child in children:
            child.kill()
        time.sleep(0.01)
        reap()


def _describe_end(ending: Ending, status: Status) -> str:
    if ending.exit_code in (DRAINED, REFUSED):
        return ending.message
    failure = status.last_failure
    if failure is None or failure.recovered_in is not None:
        failure = Failure(
            epoch=status.epoch,
            time=time.time(),
            node_rank=status.node_rank,
            reason="Exited",
            message=ending.message,
        )
    return msgspec.json.encode(failure).decode()
