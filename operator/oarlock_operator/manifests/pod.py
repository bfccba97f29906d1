"""Makes one member's pod from its revision: who it is, whom it joins, and where it may run."""

import copy
from collections.abc import Collection

from oarlock_operator.manifests import names
from oarlock_operator.manifests.names import Owner
from oarlock_operator.manifests.revision import Revision
from oarlock_operator.spec.base import Json
from oarlock_operator.spec.status import GroupStatus

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def attempt_labels(owner: Owner, group: GroupStatus) -> dict[str, str]:
    return owner.labels() | {names.ATTEMPT_LABEL: owner.suffix(group.members[0].incarnation)}


def member_labels(owner: Owner, group: GroupStatus, member: int) -> dict[str, str]:
    labels = attempt_labels(owner, group) | {
        names.GROUP_LABEL: str(group.index),
        names.MEMBER_LABEL: str(member),
        names.REVISION_LABEL: group.revision,
        names.INCARNATION_LABEL: str(group.members[member].incarnation),
    }
    # From birth: readiness then adds the leader to the Service, with or without the operator.
    return labels | owner.serving_labels() if member == 0 else labels


def pod_group_name(owner: Owner, group: GroupStatus) -> str:
    return owner.group_name(group.index, group.members[0].incarnation)


def member_pod(
    owner: Owner, revision: Revision, group: GroupStatus, member: int, avoid: Collection[str]
) -> Json:
    template = copy.deepcopy(revision.template)
    theirs, spec = template.get("metadata", {}), template["spec"]
    metadata = owner.metadata(
        group.members[member].pod, theirs.get("labels", {}) | member_labels(owner, group, member)
    )
    metadata["annotations"] = annotations = theirs.get("annotations", {})
    container = next(c for c in spec["containers"] if c["name"] == names.CONTAINER)
    container["env"] = _identity(owner, group, member) + container.get("env", [])
    if member > 0:
        container["ports"] = [p for p in container.get("ports", []) if p["containerPort"] != names.API_PORT]

    affinity = spec.setdefault("affinity", {})
    _spread(affinity, attempt_labels(owner, group), owner.labels())
    if revision.topology_key:
        affinity.setdefault("podAffinity", {}).setdefault(_REQUIRED, []).append(
            _term(attempt_labels(owner, group), revision.topology_key)
        )
    if avoid:
        annotations[names.AVOIDS_ANNOTATION] = ",".join(sorted(avoid))
        _keep_off(affinity, sorted(avoid))
    if revision.gang:
        spec["schedulerName"] = revision.gang.scheduler_name
        annotations["scheduling.k8s.io/group-name"] = pod_group_name(owner, group)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def tolerates_cordon(revision: Revision) -> bool:
    return any(
        toleration.get("key", "") in ("", "node.kubernetes.io/unschedulable")
        and toleration.get("effect", "") in ("", "NoSchedule")
        for toleration in revision.template["spec"].get("tolerations", [])
    )


def _identity(owner: Owner, group: GroupStatus, member: int) -> list[Json]:
    leader: Json
    if len(group.members) == 1:
        leader = {"value": "127.0.0.1"}
    elif member == 0:
        leader = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    else:
        leader = {"value": f"{owner.group_name(group.index, group.born)}.{owner.namespace}.svc"}
    key = {"name": owner.secret_name(group.index), "key": names.SECRET_KEY}
    return [
        {"name": "GROUP_MEMBER", "value": str(member)},
        {"name": "GROUP_INCARNATION", "value": str(group.members[member].incarnation)},
        {"name": "GROUP_LEADER", **leader},
        {"name": "GROUP_KEY", "valueFrom": {"secretKeyRef": key}},
        # Differs for each leader, so a pod of an earlier one cannot even shake hands.
        {"name": "OARLOCK_GROUP_SECRET", "value": f"$(GROUP_KEY).{group.members[0].incarnation}"},
    ]


def _term(labels: dict[str, str], topology_key: str) -> Json:
    return {"labelSelector": {"matchLabels": labels}, "topologyKey": topology_key}


def _spread(affinity: Json, group_labels: dict[str, str], deployment_labels: dict[str, str]) -> None:
    anti = affinity.setdefault("podAntiAffinity", {})
    anti.setdefault(_PREFERRED, []).extend(
        {"weight": weight, "podAffinityTerm": _term(labels, "kubernetes.io/hostname")}
        for weight, labels in ((100, group_labels), (10, deployment_labels))
    )


def _keep_off(affinity: Json, nodes: list[str]) -> None:
    # Terms are alternatives, so each needs the exclusions. A field requirement takes one value.
    selector = affinity.setdefault("nodeAffinity", {}).setdefault(_REQUIRED, {})
    for term in selector.setdefault("nodeSelectorTerms", [{}]):
        term.setdefault("matchFields", []).extend(
            {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes
        )
