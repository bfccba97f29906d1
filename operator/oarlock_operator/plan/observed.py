"""What `plan` is told: the cluster's objects, and what the engines and witnesses say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from pydantic import BaseModel

from oarlock_operator.manifests import names
from oarlock_operator.manifests.names import Owner, Settings
from oarlock_operator.spec.base import Json

# Autoscalers taint a node that they are about to drain, and may never cordon it.
_DRAIN_TAINTS = {"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"}


class RankFailure(BaseModel):
    time: float
    reason: str
    message: str = ""
    rank: int | None = None
    node_rank: int | None = None
    host: str | None = None
    device: str | None = None
    traceback: str | None = None
    recovered_in: float | None = None


class RankReport(BaseModel):
    host: str | None = None
    heartbeat_age: float | None = None


class Report(BaseModel):
    """A supervisor's /status. Unknown fields are ignored, as engines may be older or newer."""

    phase: str
    epoch: int = 0
    message: str | None = None
    missing: list[int] = []
    leader_age: float | None = None
    ranks: list[RankReport] = []
    failures: list[RankFailure] = []


@dataclass(frozen=True, slots=True)
class Contact:
    """The operator's line to one pod. Durations count its own attempts, not the wall clock."""

    report: Report | None = None  # None while the pod is silent.
    phase_s: float = 0  # How long reports have shown this phase and epoch.
    silent_s: float = 0
    node_answers: bool = True  # A kernel accepted or refused the last connection.


@dataclass(frozen=True, slots=True)
class Cause:
    reason: str
    message: str
    exit_code: int | None = None


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    labels: dict[str, str]
    avoids: frozenset[str] = frozenset()
    node: str | None = None
    ip: str | None = None
    ready: bool = False
    probe_failing: bool = False  # The kubelet says so. `ready` also falls when the node goes quiet.
    scheduling_since: datetime | None = None  # When it was placed, or first found unschedulable.
    running_since: datetime | None = None
    unschedulable: str | None = None
    waiting: Cause | None = None
    ended: Cause | None = None
    kill_at: datetime | None = None  # Set once it is being deleted.
    grace_s: int = 0

    @classmethod
    def from_json(cls, body: Json) -> Self:
        metadata, status = body["metadata"], body.get("status", {})
        conditions = {c["type"]: c for c in status.get("conditions", [])}
        scheduled = conditions.get("PodScheduled", {})
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        engine: Json = next((c.get("state", {}) for c in containers if c["name"] == names.CONTAINER), {})
        waits = [c["state"]["waiting"] for c in containers if "waiting" in c.get("state", {})]
        wait = next((w for w in waits if w.get("message")), None)
        avoids = metadata.get("annotations", {}).get(names.AVOIDS_ANNOTATION)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            labels=metadata.get("labels", {}),
            avoids=frozenset(avoids.split(",") if avoids else ()),
            node=body["spec"].get("nodeName"),
            ip=status.get("podIP"),
            ready=conditions.get("Ready", {}).get("status") == "True",
            probe_failing=conditions.get("ContainersReady", {}).get("status") == "False",
            scheduling_since=_time(scheduled.get("lastTransitionTime")),
            running_since=_time(engine.get("running", {}).get("startedAt")),
            unschedulable=scheduled.get("message", "") if scheduled.get("status") == "False" else None,
            waiting=Cause(wait.get("reason", ""), wait["message"]) if wait else None,
            ended=_ending(status, engine, containers),
            kill_at=_time(metadata.get("deletionTimestamp")),
            grace_s=metadata.get("deletionGracePeriodSeconds", 0),
        )


def _ending(status: Json, engine: Json, containers: list[Json]) -> Cause | None:
    over = status.get("phase") in ("Failed", "Succeeded")
    if over and status.get("reason"):  # Evicted or turned away by the kubelet.
        return Cause(status["reason"], status.get("message", ""))
    if end := engine.get("terminated"):
        return Cause(end.get("reason", "Error"), end.get("message", ""), end["exitCode"])
    if not over:
        return None
    for container in containers:
        if (end := container.get("state", {}).get("terminated")) and end["exitCode"]:
            return Cause("Error", f"container {container['name']} exited with code {end['exitCode']}")
    return Cause(status["phase"], "")


@dataclass(frozen=True, slots=True)
class Node:
    cordoned: bool = False
    ready: bool = True

    @classmethod
    def from_json(cls, body: Json) -> Self:
        spec, conditions = body.get("spec", {}), body.get("status", {}).get("conditions", [])
        tainted = any(taint["key"] in _DRAIN_TAINTS for taint in spec.get("taints", []))
        return cls(
            cordoned=spec.get("unschedulable", False) or tainted,
            ready=any(c["type"] == "Ready" and c["status"] == "True" for c in conditions),
        )


@dataclass(frozen=True)
class Observed:
    owner: Owner
    generation: int
    settings: Settings
    status: Json
    pods: Mapping[str, Pod]
    objects: Mapping[tuple[str, str], Json]  # All else that it owns, by kind and name.
    nodes: Mapping[str, Node] = field(default_factory=dict)
    contacts: Mapping[str, Contact] = field(default_factory=dict)  # By pod.
    api_heard_s: float = 0  # Since the start of the operator's last renewal of its own Lease.
    lease_still_s: Mapping[str, float] = field(default_factory=dict)  # By node.
    warnings: Mapping[str, str] = field(default_factory=dict)  # The kubelet's last, by pod.
    refusals: Sequence[Cause] = ()  # Writes of the last pass that the API server refused.
