import contextlib
import socket

import httpx
import psutil
import pytest

from oarlock.group.messages import Status
from oarlock.supervisor.network import listen
from oarlock.supervisor.probes import Probes
from support.servers import wait_for

CROWD = 300


@pytest.fixture(scope="module")
def address():
    listener, status = listen("127.0.0.1", 0, "--probe-port"), Status(instance="probed")
    Probes(listener, status).publish(status, available=True)
    return listener.getsockname()


@pytest.mark.parametrize("sent", [b"", b"GET /livez HTTP/1.1\r\nHo", b"GET /status?watch=1 HTTP/1.1\r\n\r\n"])
def test_clients_that_linger_shut_out_no_probe_and_hold_few_descriptors(address, sent):
    url, before = "http://{}:{}".format(*address), psutil.Process().num_fds()
    with contextlib.ExitStack() as crowd, httpx.Client(timeout=30, trust_env=False) as client:
        for _ in range(CROWD):
            crowd.enter_context(socket.create_connection(address)).sendall(sent)
        assert client.get(f"{url}/readyz").status_code == 200
        with client.stream("GET", f"{url}/status?watch=1") as watch:
            assert '"probed"' in next(watch.iter_lines())
        wait_for(lambda: psutil.Process().num_fds() - before < 1.5 * CROWD, "the oldest to be dropped", 5)


def test_headers_without_end_are_not_waited_for(address):
    with socket.create_connection(address, timeout=5) as client:
        client.sendall(b"GET /readyz HTTP/1.1\r\nCookie: " + b"x" * 20_000)
        assert client.recv(12) == b"HTTP/1.0 200"
