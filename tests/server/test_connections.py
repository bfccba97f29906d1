"""Clients that stall, against the server's own HTTP stack with its timeouts shortened."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
import uvicorn

from oarlock.config.engine import EngineConfig
from oarlock.config.recovery import RecoveryConfig
from oarlock.config.server import ServerConfig
from oarlock.server import __main__ as process
from oarlock.server import limits
from oarlock.server.frontend import Frontend
from oarlock.server.http import protocol
from oarlock.server.http.app import create_app
from oarlock.server.http.gate import Gate

SHORT_S = 0.1
POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n"
KEY = b"Authorization: Bearer key\r\n"


@pytest.fixture
def start():
    """No model is loaded, and none of these requests gets as far as needing one."""
    running = []

    def start(**settings):
        config = ServerConfig(api_key=["key"], **settings)
        frontend = Frontend(EngineConfig(model="m"), config, RecoveryConfig(), link=None)
        gate = Gate(create_app(frontend), frontend)
        server = uvicorn.Server(process._configure(SimpleNamespace(server=config), gate))
        listener = socket.create_server(("127.0.0.1", 0))
        running.append((server, thread := threading.Thread(target=server.run, args=[[listener]])))
        thread.start()
        return listener.getsockname()

    yield start
    for server, thread in running:
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("sent", [b"", b"\r\n", POST], ids=["nothing", "a blank line", "half a head"])
def test_a_client_that_does_not_finish_its_headers_is_closed(start, monkeypatch, sent):
    monkeypatch.setattr(protocol, "HEAD_TIMEOUT_S", SHORT_S)
    with socket.create_connection(start(), timeout=20) as connection:
        connection.sendall(sent)
        with contextlib.suppress(ConnectionResetError):  # if it was closed before it was read
            assert connection.recv(1) == b""


def test_a_body_that_does_not_come_is_refused(start, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", SHORT_S)
    with socket.create_connection(start(), timeout=20) as connection:
        connection.sendall(POST + KEY + b"Connection: close\r\n\r\n{")
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 400") and b"did not arrive within 0.1 s" in answer


def test_the_rest_of_a_refused_body_does_not_keep_a_connection_open(start, monkeypatch):
    monkeypatch.setattr(process, "IDLE_CONNECTION_TIMEOUT_S", 5 * SHORT_S)
    with socket.create_connection(start(), timeout=20) as connection, connection.makefile("rb") as answer:
        connection.sendall(POST + b"\r\n")
        assert answer.readline().startswith(b"HTTP/1.1 401")
        connection.sendall(b"{")
        with contextlib.suppress(ConnectionResetError):
            assert answer.read().endswith(b'"Unauthorized"}')


def test_a_request_outlasts_the_idle_time_of_the_one_before(start, monkeypatch):
    monkeypatch.setattr(process, "IDLE_CONNECTION_TIMEOUT_S", SHORT_S)
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 4 * SHORT_S)
    with socket.create_connection(start(), timeout=20) as connection:
        connection.sendall(b"GET /version HTTP/1.1\r\n" + KEY + b"\r\n" + POST + KEY + b"\r\n")
        assert b"did not arrive" in connection.makefile("rb").read()


@pytest.mark.parametrize("root_path", ["/", "/llm/", "/h"])
def test_health_needs_no_key_under_any_root_path(start, root_path):
    host, port = start(root_path=root_path)
    for prefix in ("", root_path.rstrip("/")):
        with httpx.Client(base_url=f"http://{host}:{port}{prefix}", trust_env=False) as http:
            assert [http.get(path).status_code for path in ("/health", "/version")] == [503, 401]
