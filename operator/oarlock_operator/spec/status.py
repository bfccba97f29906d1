"""What the operator writes. It is also all that the operator remembers."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from oarlock_operator.spec.base import Section

Phase = Literal["Pending", "Starting", "Ready", "Recovering", "Backoff", "Stalled", "Draining"]
Remedy = Literal["RestartInPlace", "ReplacePod", "RecreateGroup"]


class Failure(Section):
    time: datetime
    """When it was detected."""
    group: int
    """Index of the group."""
    reason: str
    """Exited, Raised, Frozen, Stalled, Unreachable, PodLost, NodeLost, OutOfMemory,
    RendezvousTimeout, RecoveryTimeout or StartRefused."""
    message: str
    """What happened."""
    remedy: Remedy
    """What was done about it."""
    rank: int | None = None
    """The rank at fault, or the first rank of the pod at fault."""
    pod: str | None = None
    """Its pod."""
    node: str | None = None
    """Its node."""
    device: str | None = None
    """Its device."""
    traceback: str | None = None
    """Tail of the rank's traceback. Kept in status.failures only."""
    recovery_seconds: float | None = None
    """Time from detection until the group was whole and ready again."""


class Member(Section):
    pod: str
    """Name of the pod."""
    incarnation: int
    """Rises with each pod in this place. The leader fences lower ones out."""
    node: str | None = None
    """Node of the pod."""
    stage: Literal["Planned", "Created", "Served"] = "Planned"
    """The furthest that the pod has been seen to get."""


class GroupStatus(Section):
    index: int
    """Value of the label oarlock.dev/group. A new group takes the lowest free index."""
    phase: Phase
    """Where the group stands."""
    since: datetime
    """When it entered this phase."""
    reason: str | None = None
    """Why it is not simply ready, in one word."""
    message: str | None = None
    """What it waits for, and what to do."""
    revision: str
    """The ControllerRevision that its pods are made from."""
    born: int
    """The incarnation with which the group began."""
    members: list[Member] = Field(default=[])
    """Its pods, leader first. Empty while it waits to be recreated."""
    has_served: bool = False
    """Whether it has ever been ready."""
    restarts: int = 0
    """Failures that restarted its ranks, in place or in new pods."""
    backoff_level: int = 0
    """Recreations since it was last stable. Each doubles the wait before the next."""
    retry_at: datetime | None = None
    """When it will be recreated."""
    moving_since: datetime | None = None
    """When a replacement was started because one of its nodes is cordoned."""
    replaces: int | None = None
    """The group on a cordoned node that this one is to take over from."""
    reported_until: float | None = None
    """Time, on the leader's clock, of the last failure taken from its reports."""
    last_failure: Failure | None = None
    """Its most recent failure."""


class AvoidedNode(Section):
    name: str
    """Name of the node."""
    until: datetime
    """When new pods may use it again."""
    reason: Literal["NodeLost", "RepeatedFailures"]
    """Why it is avoided."""


class Condition(Section):
    type: str
    """Ready, Reconciling, Degraded or Stalled."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """The cause and the next step."""
    last_transition_time: datetime
    """When status last changed."""
    observed_generation: int
    """The generation that it describes."""


class Status(Section):
    """What the operator last saw and decided."""

    observed_generation: int = 0
    """The generation that this status describes."""
    replicas: int = 0
    """Groups that exist and are not draining."""
    ready_replicas: int = 0
    """Groups that are ready."""
    updated_replicas: int = 0
    """Groups at updateRevision."""
    selector: str | None = None
    """Label selector of the serving leaders, for autoscalers."""
    current_revision: str | None = None
    """The revision that last served alone. rollout.partition keeps groups on it."""
    update_revision: str | None = None
    """The revision of the present spec."""
    restarts: int = 0
    """Restarts of all groups, past ones included."""
    last_failure: str | None = None
    """The most recent failure, in a few words."""
    incarnation: int = 0
    """The last incarnation given to a pod."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Conditions, following kstatus."""
    groups: list[GroupStatus] = Field(default=[])
    """Every group, by index."""
    failures: list[Failure] = Field(default=[])
    """The last 20 failures, oldest first."""
    avoided_nodes: list[AvoidedNode] = Field(default=[])
    """Nodes that new pods keep off."""
