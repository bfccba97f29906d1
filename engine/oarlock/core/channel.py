"""Brings an epoch's ranks together, and carries plans from rank 0 to the others.

Each epoch has a secret of its own, so a rank left over from another cannot get in.
"""

import socket

import torch.distributed as dist
import zmq
from msgspec import msgpack

from oarlock.comm.collectives import as_symptom
from oarlock.comm.connect import NEVER
from oarlock.comm.peers import Peers
from oarlock.group import sockets
from oarlock.messages.launch import RankLaunch
from oarlock.messages.steps import StepPlan


class PlanSender:
    def __init__(self, launch: RankLaunch) -> None:
        size = launch.config.tensor_parallel_size
        self._encoder = msgpack.Encoder()
        self._followers: list[bytes] = []
        store: dist.Store = dist.HashStore()
        if size > 1:
            self._socket = sockets.bind(zmq.ROUTER, launch.plan_address, launch.secret)
            store, port = _serve_store(launch.local_address)
            while len(self._followers) < size - 1:
                follower, _ = self._socket.recv_multipart()
                self._socket.send_multipart([follower, msgpack.encode((launch.local_address, port))])
                self._followers.append(follower)
        self.peers = Peers(store, 0, size, launch.local_address)

    def send(self, plan: StepPlan) -> None:
        if self._followers:
            payload = self._encoder.encode(plan)
            for follower in self._followers:
                self._socket.send_multipart([follower, payload], copy=False)


class PlanReceiver:
    def __init__(self, launch: RankLaunch) -> None:
        self._decoder = msgpack.Decoder(StepPlan)
        self._socket = sockets.connect(zmq.DEALER, launch.plan_address, launch.secret)
        self._socket.send(b"")
        host, port = msgpack.decode(self._socket.recv(), type=tuple[str, int])
        with as_symptom():
            store = dist.TCPStore(host, port, timeout=NEVER)
        self.peers = Peers(store, launch.rank, launch.config.tensor_parallel_size, launch.local_address)

    def wait(self, timeout_ms: int | None) -> bool:
        return bool(self._socket.poll(timeout_ms))

    def receive(self) -> StepPlan:
        return self._decoder.decode(self._socket.recv())


def _serve_store(host: str) -> tuple[dist.Store, int]:
    """Left to itself, the store would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=NEVER, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, port
