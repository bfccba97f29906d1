"""Between the supervisors of a group, and from each to whoever reads its /status.

Heartbeats and orders carry whole state, never changes, so any of them may be lost.
"""

from typing import Literal

from msgspec import Struct

from oarlock.messages.launch import Capacity, Phase, RankReady

TICK_S = 0.25  # bounds are counted in the observer's ticks, so a pause of its machine adds nothing

Reason = Literal["Exited", "Raised", "Frozen", "Stalled", "Unreachable"]

DRAINED, FAILED, REFUSED = 0, 1, 2  # exit codes


class Fault(Struct, frozen=True, tag=True):
    """What a member sees in one of its ranks. A Symptom came from a collective; Refused is permanent."""

    kind: Literal["Exited", "Raised", "Frozen", "Symptom", "Refused"]
    message: str
    traceback: str = ""


class RankReport(Struct, frozen=True, kw_only=True):
    rank: int
    pid: int = 0  # 0 until it is forked
    step: int = 0
    open: bool = False
    num_marks: int = 0
    num_advances: int = 0
    beat_age_s: float = 0.0
    starved: bool = False  # it wants a core or waits on a disk
    ready: RankReady | None = None
    fault: Fault | None = None
    stack: str = ""  # dumped before a stalled epoch was killed


class Heartbeat(Struct, frozen=True, kw_only=True):
    instance: str
    sequence: int
    node_rank: int
    incarnation: int
    host: str
    settings: dict[str, str]  # that must equal the leader's
    leader: str  # the instance whose orders the rest follows
    fingerprint: str | None  # of its checkpoint, once that is fetched
    preparing: str  # what it does before it can fork; empty when it can
    epoch: int  # that it last forked ranks for
    ranks: list[RankReport]  # of that epoch
    clear: bool  # none of them is left
    leaving: bool = False


class Failure(Struct, frozen=True, kw_only=True):
    epoch: int = 0
    time: float = 0.0
    rank: int | None = None
    node_rank: int | None = None
    host: str | None = None
    device: str | None = None
    reason: Reason
    message: str
    traceback: str = ""
    recovered_in: float | None = None


class RankStatus(Struct, frozen=True, kw_only=True):
    rank: int
    node_rank: int
    pid: int
    host: str
    step: int
    heartbeat_age: float


class Status(Struct, frozen=True, kw_only=True):
    version: int = 1
    instance: str
    node_rank: int = 0
    epoch: int = 0
    phase: Phase = "Starting"
    message: str = ""
    restarts: int = 0
    missing: list[int] = []
    leader_age: float | None = None
    transport: str | None = None
    ranks: list[RankStatus] = []
    last_failure: Failure | None = None
    failures: list[Failure] = []


class Ending(Struct, frozen=True):
    exit_code: int
    message: str


class Pin(Struct, frozen=True, tag=True):
    commit: str | None  # None for a folder


class Order(Struct, frozen=True, kw_only=True):
    """Ranks of an epoch before `status.epoch` are to be killed."""

    status: Status  # the leader's
    launch: bool = False  # fork this epoch's ranks
    available: bool = False  # what /readyz says
    pin: Pin | None = None
    capacity: Capacity | None = None
    ending: Ending | None = None


def next_action(order: Order, member: Heartbeat) -> Literal["kill", "fork"] | None:
    """What a member does about an order. Its ranks never overlap, and each epoch is forked once."""
    if not member.clear:
        return "kill" if order.ending or order.status.epoch > member.epoch else None
    wanted = order.launch and not order.ending and order.status.epoch > member.epoch
    return "fork" if wanted and not member.preparing else None
