"""CPU collectives that run inside a recorded step: shared memory within a node, and TCP between nodes.

Every rank adds the same values in rank order, so all get the same bits whatever the batch. A wait has no
bound, because the supervisor judges health; it sleeps after a fraction of a millisecond.
"""

import hmac
import json
import mmap
import os
import secrets
import selectors
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch
from torch import Tensor

from oarlock.comm.collectives import CollectiveError, Collectives
from oarlock.comm.peers import Peers
from oarlock.config.errors import StartError
from oarlock_kernels.cpu import NumbaKernels
from oarlock_kernels.cpu.target import BROADCAST, GATHER, MAILBOX_BYTES, SUM
from oarlock_kernels.ops import Kernels

_MAX_STRANGERS = 64


class DirectCollectives(Collectives):
    def __init__(self, kernels: Kernels, peers: Peers, ranks_per_node: int) -> None:
        assert isinstance(kernels, NumbaKernels)
        super().__init__(kernels, peers.rank, peers.size)
        first = self.rank - self.rank % ranks_per_node
        local = range(first, first + ranks_per_node)
        used = {"shm": ranks_per_node > 1, "tcp": ranks_per_node < self.size}
        self.transport = "+".join(name for name in used if used[name])
        self._mailboxes = _map_mailboxes(peers, local)
        self._sockets = _connect_sockets(peers, local) if used["tcp"] else {}
        fds = [self._sockets[rank].fileno() if rank not in local else -1 for rank in range(self.size)]
        self._peers = torch.tensor(
            [[box.data_ptr(), fd] for box, fd in zip(self._mailboxes, fds, strict=True)]
        )
        self._launch = kernels.launcher.launch
        self._empty = kernels.launcher.empty
        kernels.launcher.explain = lambda error: _lost(error // 256, os.strerror(error % 256))

    def all_reduce(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32
        self._exchange(SUM, x, 0, 1, x.nbytes, None)
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        (rows, columns), itemsize = x.shape, x.element_size()
        whole = self._empty(rows, self.size * columns, x.dtype)
        self._exchange(GATHER, x, x.stride(0) * itemsize, rows, columns * itemsize, whole)
        return whole

    def broadcast(self, x: Tensor) -> None:
        self._exchange(BROADCAST, x, 0, 1, x.nbytes, None)

    def _exchange(
        self, kind: int, x: Tensor, stride: int, rows: int, row_bytes: int, out: Tensor | None
    ) -> None:
        self.kernels.mark()
        self._launch("exchange", 1, kind, self._peers, self.rank, self.size, x, stride, rows, row_bytes, out)


def _lost(rank: int, cause: object) -> CollectiveError:
    return CollectiveError(f"The link to rank {rank} failed: {cause}")


@contextmanager
def _reaching(rank: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _lost(rank, error) from error


def _map_mailboxes(peers: Peers, local: range) -> list[Tensor]:
    """They have no name, so they go with the last rank that maps them, however it ends."""
    with open(os.memfd_create("oarlock-mailbox"), "r+b") as own:
        own.truncate(MAILBOX_BYTES)
        paths = peers.exchange("mailbox", f"/proc/{os.getpid()}/fd/{own.fileno()}")
        mailboxes = []
        for rank, path in enumerate(paths):
            if rank in local:
                with _reaching(rank), open(path, "r+b") as file:
                    mailboxes.append(mmap.mmap(file.fileno(), MAILBOX_BYTES))
            else:
                mailboxes.append(mmap.mmap(-1, MAILBOX_BYTES, mmap.MAP_PRIVATE))
        peers.exchange("mailbox-mapped", "")
    return [torch.frombuffer(mailbox, dtype=torch.uint8) for mailbox in mailboxes]


def _connect_sockets(peers: Peers, local: range) -> dict[int, socket.socket]:
    """Each rank calls those of lower nodes, and proves itself with a password that only the group knows."""
    host = _listening_address(peers.local_address)
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    passwords = {rank: secrets.token_hex(16) for rank in range(local.stop, peers.size)}
    sockets = {}
    with socket.create_server(address, family=family) as listener:
        offers = peers.exchange("listener", json.dumps([host, listener.getsockname()[1], passwords]))
        for rank in range(local.start):
            their_host, port, their_passwords = json.loads(offers[rank])
            with _reaching(rank):
                sockets[rank] = socket.create_connection((their_host, port))
                sockets[rank].sendall(their_passwords[str(peers.rank)].encode())
        sockets |= _accept(listener, passwords)
    for link in sockets.values():
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sockets


def _listening_address(routed: str) -> str:
    if not (interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
        return routed
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in psutil.net_if_addrs().get(interface, []):
            if entry.family == family:
                return entry.address
    raise StartError(f"GLOO_SOCKET_IFNAME names {interface!r}, which is no interface with an address here.")


def _accept(listener: socket.socket, passwords: dict[int, str]) -> dict[int, socket.socket]:
    """A caller that is silent or wrong, such as a port scanner, delays nobody."""
    sockets: dict[int, socket.socket] = {}
    heard: dict[socket.socket, bytes] = {}
    length = len(next(iter(passwords.values()), ""))
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(sockets) < len(passwords):
            caller = selector.select()[0][0].fileobj
            assert isinstance(caller, socket.socket)
            if caller is listener:
                heard[new := listener.accept()[0]] = b""
                selector.register(new, selectors.EVENT_READ)
                if len(heard) <= len(passwords) + _MAX_STRANGERS:
                    continue
                caller = next(iter(heard))
            else:
                with suppress(OSError):
                    heard[caller] += (part := caller.recv(length - len(heard[caller])))
                    if part and len(heard[caller]) < length:
                        continue
            selector.unregister(caller)
            said = heard.pop(caller)
            ranks = [rank for rank in passwords if hmac.compare_digest(said, passwords[rank].encode())]
            if ranks:
                sockets[ranks[0]] = caller
            else:
                caller.close()
    for stranger in heard:
        stranger.close()
    return sockets
