import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from oarlock.group import sockets
from support.servers import free_port

OUTCOMES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_only_holders_of_the_epochs_secret_get_in(host):
    address = sockets.tcp_address(host, free_port())
    current, old = sockets.epoch_secret("secret", 2), sockets.epoch_secret("secret", 1)
    with sockets.bind(zmq.PULL, address, current) as server, server.get_monitor_socket(OUTCOMES) as monitor:
        server.rcvtimeo = monitor.rcvtimeo = 60_000
        with sockets.connect(zmq.PUSH, address, old) as stranger:
            stranger.send(b"old")
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            server.disable_monitor()
            with sockets.connect(zmq.PUSH, address, current) as member:
                member.send(b"current")
                assert server.recv() == b"current"
