"""What `plan` answers."""

from dataclasses import dataclass, field

from oarlock_operator.plan.observed import Pod
from oarlock_operator.spec.base import Json
from oarlock_operator.spec.status import Failure, Status


@dataclass(frozen=True)
class Create:
    body: Json


@dataclass(frozen=True)
class Update:
    body: Json


@dataclass(frozen=True)
class Delete:
    kind: str
    name: str
    uid: str


@dataclass(frozen=True)
class EnsureSecret:
    """Creates a group's Secret unless it exists. The key is drawn outside of `plan`."""

    group: int


@dataclass(frozen=True)
class LabelPod:
    pod: Pod
    labels: dict[str, str | None]


@dataclass(frozen=True)
class DeletePod:
    """Takes the pod out of the client Service, then deletes it."""

    pod: Pod
    grace_s: int | None  # None gives it all the time that its spec allows for a drain.


Action = Create | Update | Delete | EnsureSecret | LabelPod | DeletePod


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass
class Plan:
    """The status is written first. The actions follow from it, so they can be repeated."""

    status: Status
    actions: list[Action] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    recovered: list[Failure] = field(default_factory=list)
    # What the next pass needs to be told about.
    listen_to: list[Pod] = field(default_factory=list)
    unexplained: list[Pod] = field(default_factory=list)
    again_in_s: float = 30
