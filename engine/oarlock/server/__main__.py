"""The API process, which the leader's supervisor starts."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Iterator

import msgspec
import uvicorn
import uvloop
from prometheus_client import disable_created_metrics
from starlette.middleware.cors import CORSMiddleware

from oarlock.config.errors import StartError
from oarlock.config.logs import configure_logging
from oarlock.group.link import ApiLaunch, Link
from oarlock.messages.launch import GroupState
from oarlock.server.frontend import Frontend
from oarlock.server.http.app import create_app
from oarlock.server.http.credentials import tls_context
from oarlock.server.http.gate import Gate
from oarlock.server.http.protocol import BoundedProtocol, drop_dead_clients
from oarlock.server.limits import IDLE_CONNECTION_TIMEOUT_S

logger = logging.getLogger("oarlock.server")

LAST_WORDS_S = 2  # for failed streams to write their error


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the supervisor takes the signals, and says when to drain


async def serve(launch: ApiLaunch, link: Link) -> None:
    frontend = Frontend(launch.engine, launch.server, launch.recovery, link)
    gate = Gate(create_app(frontend), frontend)
    server = _Server(_configure(launch, gate))
    listener = socket.socket(fileno=launch.listen_fd)
    listener.set_inheritable(False)
    drop_dead_clients(listener)
    knows_state, draining = asyncio.Event(), asyncio.Event()

    def on_state(state: GroupState) -> None:
        knows_state.set()
        if state.phase == "Draining":
            draining.set()

    async def accept() -> None:
        # If this process replaces another, clients wait in the listener's queue until it has the model.
        await knows_state.wait()
        await server.serve([listener])

    serving = asyncio.create_task(accept())
    lives = [
        asyncio.create_task(frontend.follow(on_state)),
        asyncio.create_task(_drain(frontend, gate, draining)),
    ]
    try:
        ended, _ = await asyncio.wait([serving, *lives], return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()
    finally:
        gate.refuses = server.should_exit = True
        frontend.close()
        knows_state.set()
        await serving


async def _drain(frontend: Frontend, gate: Gate, draining: asyncio.Event) -> None:
    await draining.wait()
    await asyncio.sleep(frontend.recovery.shutdown_delay)  # a Service goes on sending for a moment
    gate.refuses = True
    try:
        await asyncio.wait_for(gate.is_idle.wait(), frontend.recovery.shutdown_timeout)
    except TimeoutError:
        if not gate.is_idle.is_set():
            logger.warning("Failing the requests that are still open after --shutdown-timeout")


def _configure(launch: ApiLaunch, gate: Gate) -> uvicorn.Config:
    origins = launch.server.allowed_origins
    config = uvicorn.Config(
        CORSMiddleware(gate, origins, allow_methods=["*"], allow_headers=["*"]) if origins else gate,
        http=BoundedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=IDLE_CONNECTION_TIMEOUT_S,
        timeout_graceful_shutdown=LAST_WORDS_S,
    )
    config.load()
    config.ssl = tls_context(launch.server)
    return config


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    launch = msgspec.json.decode(sys.stdin.buffer.read(), type=ApiLaunch)
    configure_logging(launch.member, "api")
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # each stream is a descriptor
    disable_created_metrics()  # type: ignore[no-untyped-call]
    gc.freeze()  # a full collection then skips all that the imports made, and pauses no stream for long
    link = Link(launch.link_fd, launch.secret)
    try:
        uvloop.run(serve(launch, link))
    except StartError as error:
        link.refuse(str(error))
        sys.exit(2)


if __name__ == "__main__":
    main()
