"""Between a supervisor and the processes that it starts."""

from typing import Literal

from msgspec import Struct

from oarlock.config.engine import EngineConfig

Phase = Literal["Starting", "Ready", "Recovering", "Draining", "Failed"]


class Capacity(Struct, frozen=True, kw_only=True):
    """What the ranks settled on at the first start. Admission relies on it, so every epoch keeps it."""

    max_model_len: int  # a request this long fits in the pool
    num_blocks: int
    vocab_size: int
    hidden_size: int
    dtype: str
    takes_images: bool


class RankLaunch(Struct, frozen=True, kw_only=True):
    config: EngineConfig
    checkpoint: str  # a local folder
    epoch: int
    rank: int
    secret: str  # the group's
    plan_address: str  # a ZMQ endpoint, which rank 0 binds and the others connect to
    local_address: str  # this member's IP address on the route to the leader
    core_address: str  # where rank 0 meets the API process
    shard_path: str  # a file in memory that outlives the rank, for its packed weights; empty at first
    capacity: Capacity | None  # None until the group has been ready once


class RankReady(Struct, frozen=True, kw_only=True, tag=True):
    """The rank has run a step with its group."""

    capacity: Capacity
    device: str
    transport: str


class GroupState(Struct, frozen=True, kw_only=True, tag=True):
    """Sent to the API process when it connects and at each change."""

    epoch: int
    phase: Phase
    message: str = ""  # why the group cannot generate
    checkpoint: str | None = None  # a local folder, once it is fetched
    tokenizer: str | None = None  # likewise
    capacity: Capacity | None = None
    core_address: str | None = None  # set only while this epoch's ranks can generate, in a drain too
    alone: list[int] = []  # requests to resubmit with `alone`
    condemned: list[int] = []  # requests that killed ranks while alone
