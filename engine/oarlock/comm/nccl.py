"""Forms NCCL's collectives, and finds out how they travel."""

import ipaddress
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from oarlock.comm.collectives import TorchCollectives, as_symptom
from oarlock_kernels.ops import Kernels

logger = logging.getLogger(__name__)

# As in "Channel 00/0 : 1[1] -> 0[0] [send] via NET/IB/2/GDRDMA" and "... via P2P/CUMEM/read".
_CONNECTION = re.compile(r"\] via (?:(P2P|SHM)\b|(NET/.+?)/\d+(?:\(\d+\))?(/GDRDMA)?)")


def connect_nccl(
    kernels: Kernels, store: dist.Store, rank: int, size: int, local_address: str
) -> TorchCollectives:
    """Once in a process, with its GPU as the current device: NCCL reads its environment only once."""
    for name, value in default_environment(local_address).items():
        os.environ.setdefault(name, value)
    log = _divert_log()
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(days=7)  # the supervisor judges health
    with as_symptom():
        backend: Any = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
        backend.eager_connect_single_device(kernels.device)  # a communicator cannot be made inside a graph
        backend.allreduce([torch.zeros(1, device=kernels.device)]).wait()
        torch.cuda.synchronize()
        store.set(f"links/{rank}", " ".join(links(log.read_text(errors="replace").splitlines())))
        used = {link for other in range(size) for link in store.get(f"links/{other}").decode().split()}
    if rank == 0 and "NET/Socket" in used:
        logger.warning(
            "NCCL found no RDMA device and uses TCP sockets, which slows every step. "
            "Set NCCL_DEBUG=INFO to see what it tried."
        )
    return TorchCollectives(kernels, backend, f"nccl ({', '.join(sorted(used))})" if used else "nccl")


def default_environment(local_address: str) -> dict[str, str]:
    """What holds unless the user has set it."""
    defaults = {
        # torch's watchdog would abort a rank whose peer failed, which would then be blamed for it.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
        # Connect every algorithm now, so that the KV pool is sized after their buffers exist.
        "NCCL_RUNTIME_CONNECT": "0",
    }
    if "NCCL_SOCKET_IFNAME" not in os.environ:
        wanted = ipaddress.ip_address(local_address.partition("%")[0])
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address.partition("%")[0] == str(wanted) for address in addresses):
                defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without "=", a prefix
                defaults["NCCL_SOCKET_FAMILY"] = "AF_INET6" if wanted.version == 6 else "AF_INET"
    return defaults


def links(log_lines: Iterable[str]) -> set[str]:
    """The kinds of connection that NCCL's log reports, such as P2P, SHM, NET/Socket and NET/IB/GDRDMA."""
    found = (_CONNECTION.search(line) for line in log_lines)
    return {"".join(match.groups("")).replace(" ", "-") for match in found if match}


def _divert_log() -> Path:
    """NCCL tells its transports to nothing but its log, and only at the level INFO."""
    is_verbose = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
    if not is_verbose:
        os.environ["NCCL_DEBUG"] = "INFO"
    if name := os.environ.get("NCCL_DEBUG_FILE"):
        host = socket.gethostname().partition(".")[0]
        path = Path(name.replace("%h", host).replace("%p", str(os.getpid())))
        return path if path.is_file() or not path.exists() else Path(os.devnull)  # never read a terminal
    path = Path(f"/proc/self/fd/{os.memfd_create('nccl-log')}")
    os.environ["NCCL_DEBUG_FILE"] = str(path)
    threading.Thread(target=_relay, args=(path, is_verbose), daemon=True).start()
    return path


def _relay(path: Path, is_verbose: bool) -> None:
    with path.open(errors="replace") as log:
        while True:
            for line in log.readlines():
                if "NCCL WARN" in line:
                    logger.warning("%s", line.strip())
                elif is_verbose and line.strip():
                    logger.info("%s", line.strip())
            time.sleep(1)
