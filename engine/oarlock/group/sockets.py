"""Sockets that admit only the holders of a secret.

Both CURVE key pairs come from the secret. The handshake never sends the server's public key and cannot
begin without it, so each side proves the secret to the other and no authenticator thread is needed.
"""

import hmac

import zmq
from zmq.utils import z85

Socket = zmq.Socket[bytes]


def bind(socket_type: int, address: str, secret: str) -> Socket:
    socket = _create(socket_type)
    socket.curve_server = True
    socket.curve_secretkey = _private_key(secret, "server")
    try:
        socket.bind(address)
    except zmq.ZMQError:
        socket.close()
        raise
    return socket


def connect(socket_type: int, address: str, secret: str) -> Socket:
    socket = _create(socket_type)
    socket.curve_serverkey = zmq.curve_public(_private_key(secret, "server"))
    socket.curve_secretkey = _private_key(secret, "client")
    socket.curve_publickey = zmq.curve_public(_private_key(secret, "client"))
    # conntrack pins an attempt that was made before a Service had its endpoint, so give it up soon.
    socket.connect_timeout = 1000
    socket.reconnect_ivl = 10
    socket.reconnect_ivl_max = 80
    socket.connect(address)
    return socket


def epoch_secret(secret: str, epoch: int) -> str:
    """Ranks of different epochs hold different secrets, so they cannot reach each other."""
    return _digest(secret, f"epoch {epoch}").hex()


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _create(socket_type: int) -> Socket:
    socket: Socket = zmq.Context.instance().socket(socket_type)
    socket.ipv6 = True
    socket.linger = 0
    socket.tcp_keepalive = 1
    return socket


def _private_key(secret: str, role: str) -> bytes:
    return z85.encode(_digest(secret, role))


def _digest(secret: str, purpose: str) -> bytes:
    return hmac.digest(secret.encode(errors="surrogateescape"), purpose.encode(), "sha256")
