"""Lets the ranks tell each other small things while they start."""

import torch.distributed as dist

from oarlock.comm.collectives import as_symptom


class Peers:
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
