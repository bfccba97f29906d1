"""Everything that a deployment owns besides its pods.

Each spec is written as the API server returns it, defaults included and empty lists left out,
so that plain equality tells whether someone has edited it.
"""

from oarlock_operator.manifests import names
from oarlock_operator.manifests.names import Owner, Settings
from oarlock_operator.manifests.pod import attempt_labels, pod_group_name
from oarlock_operator.manifests.revision import Revision
from oarlock_operator.spec.base import Json
from oarlock_operator.spec.resource import Gang, InferencePool, Network
from oarlock_operator.spec.status import GroupStatus


def _object(api_version: str, kind: str, metadata: Json, **fields: object) -> Json:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def _service(metadata: Json, selector: dict[str, str], ports: dict[str, int], *, unready: bool) -> Json:
    spec = {
        "type": "ClusterIP",
        "selector": selector,
        "ports": [{"name": n, "port": p, "targetPort": p, "protocol": "TCP"} for n, p in ports.items()],
        "publishNotReadyAddresses": unready or None,
    }
    return _object("v1", "Service", metadata, spec=spec)


def client_service(owner: Owner) -> Json:
    metadata = owner.metadata(owner.name)
    return _service(metadata, owner.serving_labels(), {"http": names.API_PORT}, unready=False)


def leader_service(owner: Owner, group: GroupStatus) -> Json:
    """Its address outlives the group's leaders, so no worker waits on a DNS cache."""
    attempt = attempt_labels(owner, group) if group.members else {names.ATTEMPT_LABEL: "none"}
    return _service(
        owner.metadata(owner.group_name(group.index, group.born)),
        attempt | {names.MEMBER_LABEL: "0"},
        {"control": names.MASTER_PORT, "steps": names.MASTER_PORT + 1},
        unready=True,
    )


def _policy(metadata: Json, selector: dict[str, str], ingress: list[Json]) -> Json:
    spec = {"podSelector": {"matchLabels": selector}, "policyTypes": ["Ingress"], "ingress": ingress}
    return _object("networking.k8s.io/v1", "NetworkPolicy", metadata, spec=spec)


def _as_stored(value: object) -> object:
    """The API server keeps an empty selector, but drops empty lists and an empty matchLabels."""
    if isinstance(value, list):
        return [_as_stored(item) for item in value]
    if isinstance(value, dict):
        return {k: _as_stored(v) for k, v in value.items() if v != [] and (k, v) != ("matchLabels", {})}
    return value


def deployment_policy(owner: Owner, network: Network, settings: Settings) -> Json:
    """Closes every port but two: the probe port to the operator, and the API port."""
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.operator_namespace}},
        "podSelector": {"matchLabels": {names.APP_LABEL: "oarlock-operator"}},
    }
    ingress: list[Json] = [{"from": [operator], "ports": [{"port": names.PROBE_PORT, "protocol": "TCP"}]}]
    api = {"ports": [{"port": names.API_PORT, "protocol": "TCP"}]}
    if network.api_from is None:
        ingress.append(api)
    elif network.api_from:  # A rule with an empty `from` would admit everyone.
        ingress.append({"from": _as_stored(network.api_from), **api})
    return _policy(owner.metadata(owner.name), owner.labels(), ingress)


def group_policy(owner: Owner, group: GroupStatus) -> Json:
    """Opens a group's pods to each other, on all ports, since collectives choose their own."""
    members = owner.labels() | {names.GROUP_LABEL: str(group.index)}
    metadata = owner.metadata(owner.group_name(group.index, group.born))
    return _policy(metadata, members, [{"from": [{"podSelector": {"matchLabels": members}}]}])


def disruption_budget(owner: Owner, pods: int) -> Json:
    """Refuses the eviction of every ready pod: the operator moves whole groups instead."""
    spec = {
        "selector": {"matchLabels": owner.labels()},
        "minAvailable": pods,
        "maxUnavailable": None,  # It would be taken from the scale subresource's count of groups.
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _object("policy/v1", "PodDisruptionBudget", owner.metadata(owner.name), spec=spec)


def controller_revision(owner: Owner, name: str, revision: Revision, generation: int) -> Json:
    metadata = owner.metadata(name)
    return _object("apps/v1", "ControllerRevision", metadata, data=revision.to_json(), revision=generation)


def group_secret(owner: Owner, index: int, key: str) -> Json:
    metadata = owner.metadata(owner.secret_name(index))
    return _object("v1", "Secret", metadata, immutable=True, stringData={names.SECRET_KEY: key})


def pod_group(owner: Owner, group: GroupStatus, gang: Gang, priority_class: str | None) -> Json:
    spec = {"minMember": len(group.members), "queue": gang.queue, "priorityClassName": priority_class}
    metadata = owner.metadata(pod_group_name(owner, group))
    return _object("scheduling.volcano.sh/v1beta1", "PodGroup", metadata, spec=spec)


def inference_pool(owner: Owner, pool: InferencePool) -> Json:
    spec = {
        "selector": {"matchLabels": owner.serving_labels()},
        "targetPorts": [{"number": names.API_PORT}],
        "endpointPickerRef": {
            "group": "",
            "kind": "Service",
            "name": pool.endpoint_picker_name,
            "port": {"number": pool.endpoint_picker_port},
            "failureMode": pool.failure_mode,
        },
    }
    return _object("inference.networking.k8s.io/v1", "InferencePool", owner.metadata(owner.name), spec=spec)
