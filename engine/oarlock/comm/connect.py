"""Chooses and forms the collectives of a group."""

import logging
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oarlock.comm.collectives import Collectives, TorchCollectives, as_symptom
from oarlock.comm.peers import Peers
from oarlock.config.engine import EngineConfig
from oarlock_kernels.ops import Kernels

logger = logging.getLogger(__name__)

# The supervisor judges health. A timeout here could only end a group that is slow but alive.
NEVER = timedelta(days=7)


def connect(kernels: Kernels, peers: Peers, config: EngineConfig) -> Collectives:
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
    elif config.kernels != "reference" and not config.disable_custom_all_reduce:
        from oarlock.comm.direct import DirectCollectives

        return DirectCollectives(kernels, peers, config.ranks_per_node)
    return connect_gloo(kernels, peers)


def connect_gloo(kernels: Kernels, peers: Peers) -> TorchCollectives:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = NEVER
    options._threads = 1
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        options._devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
    else:
        options._devices = [gloo.create_device(hostname=peers.local_address)]
    with as_symptom():
        backend = gloo(dist.PrefixStore("gloo", peers.store), peers.rank, peers.size, options)
    return TorchCollectives(kernels, backend, "gloo")
