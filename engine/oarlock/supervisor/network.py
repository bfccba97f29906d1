"""Ports and addresses."""

import contextlib
import ipaddress
import os
import socket
import threading
import time
from typing import NamedTuple

from oarlock.config.errors import StartError

_RESOLVE_EVERY_S = 1


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`::` takes IPv4 too, and IPv4 alone on a machine without IPv6."""
    try:
        if host == "::" and socket.has_dualstack_ipv6():
            return socket.create_server(
                (host, port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
            )
        name = "0.0.0.0" if host in ("", "::") else host
        family, address = _lookup(name, port)
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else str(error)
        raise StartError(f"Cannot listen on {host} port {port} ({flag}): {cause}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Route(NamedTuple):
    leader: str
    local: str  # this machine's address on the way there


class Router:
    """Finds the route to the leader on a thread, because a name may resolve slowly, or not yet."""

    def __init__(self, host: str, port: int) -> None:
        self.route: Route | None = None
        self._wanted = threading.Event()
        self._wanted.set()
        threading.Thread(target=self._run, args=(host, port), name="router", daemon=True).start()

    def refresh(self) -> None:
        self._wanted.set()

    def _run(self, host: str, port: int) -> None:
        while self._wanted.wait():
            with contextlib.suppress(OSError, UnicodeError):
                family, address = _lookup(host, port)
                with socket.socket(family, socket.SOCK_DGRAM) as probe:
                    probe.connect(address)  # sends nothing
                    self.route = Route(address[0], probe.getsockname()[0])
                self._wanted.clear()
            time.sleep(_RESOLVE_EVERY_S)


def _lookup(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    """IPv4 first, so that every member makes the same choice for a name that has both."""
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
    return family, (str(address[0]), port)
