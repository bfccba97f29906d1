"""The probe port: /livez, /readyz and /status. It runs on threads, so no client can delay a heartbeat."""

import contextlib
import io
import socket
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec
from msgspec.structs import replace

from oarlock.group.messages import Status

_REPEAT_S = 0.7  # with the tick that it waits for, under a second
_LOOP_TIMEOUT_S = 5
# So that clients cannot use up the descriptors that a restart needs, or the memory.
_MAX_CLIENTS = 128
_MAX_HEAD_BYTES = 1 << 14


class Probes(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, status: Status) -> None:
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.status = status
        self.available = False
        self.published = threading.Condition()
        self.published_at = time.monotonic()
        self.clients: list[socket.socket] = []  # oldest first; guarded by `published`
        threading.Thread(target=self.serve_forever, args=[None], name="probes", daemon=True).start()

    def publish(self, status: Status, available: bool) -> None:
        with self.published:
            self.status, self.available, self.published_at = status, available, time.monotonic()
            self.published.notify_all()

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest client makes room: a probe is brief, and a watcher comes back."""
        with self.published:
            self.clients.append(request)
            if len(self.clients) > _MAX_CLIENTS:
                with contextlib.suppress(OSError):
                    self.clients.pop(0).shutdown(socket.SHUT_RDWR)
                self.published.notify_all()
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self.published, contextlib.suppress(ValueError):
            self.clients.remove(request)
        super().close_request(request)

    def loop_runs(self) -> bool:
        with self.published:  # it waits, because the whole machine may have paused
            return self.published.wait_for(lambda: time.monotonic() - self.published_at < _LOOP_TIMEOUT_S, 1)


class _Handler(BaseHTTPRequestHandler):
    server: Probes
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # the client left, or sent no URL
            head = bytearray()
            with self.rfile:
                while (line := self.rfile.readline(_MAX_HEAD_BYTES - len(head))).strip():
                    head += line
            self.rfile = io.BytesIO(head)
            super().handle()

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/livez":
            self._answer_probe(self.server.loop_runs())
        elif url.path == "/readyz":
            self._answer_probe(self.server.available)
        elif url.path != "/status":
            self._answer(HTTPStatus.NOT_FOUND, b"The paths are /livez, /readyz and /status.\n")
        elif parse_qs(url.query).get("watch") in (["1"], ["true"]):
            self._watch()
        else:
            self._answer(HTTPStatus.OK, msgspec.json.encode(self.server.status) + b"\n", "application/json")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer_probe(self, passes: bool) -> None:
        code = HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE
        self._answer(code, f"{self.server.status.phase}\n".encode())

    def _answer(self, code: HTTPStatus, body: bytes | None, content_type: str = "text/plain") -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        if body is not None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    def _watch(self) -> None:
        """Lines follow the supervisor's loop, so they stop if it does."""
        self._answer(HTTPStatus.OK, None, "application/x-ndjson")
        while self.command == "GET":
            sent, sent_at = self.server.status, time.monotonic()
            self.wfile.write(msgspec.json.encode(sent) + b"\n")
            with self.server.published:
                while (
                    _gist(self.server.status) == _gist(sent)
                    and self.server.published_at < sent_at + _REPEAT_S
                    and self.connection in self.server.clients
                ):
                    self.server.published.wait()


def _gist(status: Status) -> Status:
    return replace(status, ranks=[], leader_age=None)
