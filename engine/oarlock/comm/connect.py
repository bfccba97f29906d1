"""Chooses and forms the collectives of a group."""

import logging
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from oarlock.comm.collectives import Collectives, TorchCollectives, as_symptom
from oarlock_kernels.ops import Kernels

logger = logging.getLogger(__name__)

# The supervisor judges health. A timeout here could only end a group that is slow but alive.
NEVER = timedelta(days=7)


class Peers:
    """Lets the ranks tell each other small things while they start."""

    def __init__(self, store: dist.Store, rank: int, size: int, local_address: str) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.local_address = local_address

    def exchange(self, topic: str, value: str) -> list[str]:
        """Every rank's value, in rank order. Each topic is used once."""
        with as_symptom():
            self.store.set(f"{topic}/{self.rank}", value)
            return [self.store.get(f"{topic}/{rank}").decode() for rank in range(self.size)]


def connect(kernels: Kernels, peers: Peers) -> Collectives:
    if peers.size == 1:
        return Collectives(kernels)
    if kernels.device.type == "cuda":
        # NCCL takes ranks with different host ids to be on different hosts, whatever their cards.
        uuid = torch.cuda.get_device_properties(kernels.device).uuid
        cards = peers.exchange("card", f"{os.environ.get('NCCL_HOSTID', '')}/{uuid}")
        if len(set(cards)) == peers.size:
            from oarlock.comm.nccl import connect_nccl

            return connect_nccl(kernels, peers.store, peers.rank, peers.size, peers.local_address)
        logger.warning("Ranks share a GPU, so they use gloo, which is far slower than NCCL.")
    return connect_gloo(kernels, peers)


def connect_gloo(kernels: Kernels, peers: Peers) -> TorchCollectives:
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = NEVER
    options._threads = 1
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        options._devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
    else:
        options._devices = [gloo.create_device(hostname=peers.local_address)]
    with as_symptom():
        backend = gloo(dist.PrefixStore("gloo", peers.store), peers.rank, peers.size, options)  # type: ignore[arg-type]
    return TorchCollectives(kernels, backend, "gloo")
