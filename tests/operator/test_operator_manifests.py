"""The objects that the operator writes, and the files generated from its models."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from oarlock.cli.serve import parse_settings
from oarlock.group.messages import Failure, RankStatus, Status
from oarlock_operator.plan.advice import ADVICE
from oarlock_operator.plan.observed import Cause, Node, Pod, Report
from oarlock_operator.spec.crd import custom_resource_definition
from oarlock_operator.spec.generate import generated_files
from support.world import SETTINGS, World

ROOT = Path(__file__).parents[2]
GPUS = {"resources": {"limits": {"nvidia.com/gpu": "8", "cpu": 0.5}}}


def leader(**spec):
    return World(**spec).run(1).member(0, 0)


def by_name(items):
    return {item["name"]: item for item in items}


@pytest.mark.parametrize("path", generated_files())
def test_generated_files_are_current(path):
    assert (ROOT / path).read_text() == generated_files()[path], "run `make generate`"


def test_kubectl_explain_has_a_description_of_every_field():
    def undescribed(node, path):
        for name, field in node.get("items", node).get("properties", {}).items():
            yield from [] if field.get("description") else [f"{path}.{name}"]
            yield from undescribed(field, f"{path}.{name}")

    schema = custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(schema, "")) == [".apiVersion", ".kind", ".metadata"]


def test_the_runbook_covers_every_reason_that_has_advice():
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert [reason for reason in ADVICE if f"`{reason}`" not in runbook] == []


def test_the_engine_understands_the_command_that_a_worker_gets(monkeypatch):
    model = {"name": "org/model", "revision": "v2", "servedNames": ["gpt"]}
    engine = {"maxModelLen": 512, "dtype": "float32", "args": ["--max-num-seqs", "7"]}
    world = World(model=model, engine=engine, group={"size": 2, "ranksPerPod": 2}).run(1)
    container = world.member(0, 1).container
    values = {variable["name"]: variable.get("value", "key") for variable in container["env"]}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: values[match[1]], text)

    monkeypatch.setenv("OARLOCK_GROUP_SECRET", expand(values["OARLOCK_GROUP_SECRET"]))
    settings, ignored = parse_settings([*map(expand, container["command"][2:]), *container["args"]])
    assert not ignored
    assert (settings.engine.tensor_parallel_size, settings.engine.nnodes, settings.engine.node_rank) == (
        4,
        2,
        1,
    )
    assert (settings.engine.model, settings.engine.max_model_len, settings.engine.max_num_seqs) == (
        "org/model",
        512,
        7,
    )


def test_the_operator_understands_the_engines_status():
    failure = Failure(time=5.0, rank=1, node_rank=1, reason="Frozen", message="No beat.", recovered_in=1.5)
    rank = RankStatus(rank=0, node_rank=0, pid=7, host="pod", step=1, heartbeat_age=0.25)
    status = Status(instance="a", epoch=2, missing=[1], leader_age=0.5, ranks=[rank], failures=[failure])
    report = Report.model_validate_json(msgspec.json.encode(status))
    for parsed in (report, *report.ranks, *report.failures):
        assert parsed.model_fields_set == type(parsed).model_fields.keys()


def test_ranks_follow_the_gpu_limit():
    assert leader(group={"size": 2}, engine=GPUS).flags["tensor-parallel-size"] == "16"


def test_gpus_from_the_pod_template_may_not_sit_idle_either():
    template = {"spec": {"containers": [{"name": "engine", **GPUS}]}}
    world = World(group={"ranksPerPod": 2}, podTemplate=template).run(1)
    assert "ranksPerPod is 2, but each pod has 8 GPUs" in world.condition("Stalled").message
    assert not world.pods


def test_the_pod_template_merges_by_name():
    token = {"name": "HF_HOME", "valueFrom": {"configMapKeyRef": {"name": "paths", "key": "hub"}}}
    engine = {"name": "engine", "env": [token], "readinessProbe": {"periodSeconds": 9}, "livenessProbe": None}
    spec = {
        "containers": [{"name": "sidecar", "image": "proxy"}, engine],
        "volumes": [{"name": "tmp", "ephemeral": {}}],
        "restartPolicy": "Always",
    }
    labels = {"team": "search", "oarlock.dev/member": "7"}
    pod = leader(podTemplate={"metadata": {"labels": labels}, "spec": spec})

    assert (pod.labels["team"], pod.labels["oarlock.dev/member"]) == ("search", "0")
    assert list(by_name(pod.body["spec"]["containers"])) == ["engine", "sidecar"]
    assert by_name(pod.container["env"])["HF_HOME"] == token
    assert by_name(pod.container["env"])["HOME"]["value"] == "/tmp"
    assert (
        pod.container["readinessProbe"]["periodSeconds"],
        pod.container["readinessProbe"]["timeoutSeconds"],
    ) == (9, 5)
    assert "livenessProbe" not in pod.container
    assert by_name(pod.body["spec"]["volumes"])["tmp"] == {"name": "tmp", "ephemeral": {}}
    assert pod.body["spec"]["restartPolicy"] == "Never"


def test_pods_get_no_token_no_service_links_and_memory_for_dev_shm():
    spec = leader().body["spec"]
    assert (spec["automountServiceAccountToken"], spec["enableServiceLinks"]) == (False, False)
    assert by_name(spec["volumes"])["shm"]["emptyDir"] == {"medium": "Memory"}


def test_weights_from_a_claim_are_served_under_the_models_names():
    pod = leader(
        model={"name": "org/model", "claimName": "weights", "path": "/a/$(HOME)/", "servedNames": ["gpt"]}
    )
    assert pod.container["command"][2:6] == ["/models/a/$$(HOME)", "--served-model-name", "org/model", "gpt"]
    claim = by_name(pod.body["spec"]["volumes"])["models"]["persistentVolumeClaim"]
    assert claim == {"claimName": "weights", "readOnly": True}


def test_a_hub_cache_can_outlive_the_pod():
    model = {"name": "org/model", "cacheVolumeName": "hub"}
    assert "podTemplate.spec.volumes lacks" in World(model=model).run(1).condition("Stalled").message
    pod = leader(model=model, podTemplate={"spec": {"volumes": [{"name": "hub", "nfs": {}}]}})
    mount = by_name(pod.container["volumeMounts"])["hub"]
    assert (mount["mountPath"], mount["readOnly"]) == (
        by_name(pod.container["env"])["HF_HOME"]["value"],
        False,
    )


def test_keys_and_certificates_are_whole_volumes_so_that_they_rotate():
    pod = leader(engine={"apiKeySecretRef": {"name": "keys", "key": "prod"}, "tlsSecretName": "cert"})
    mounts = by_name(pod.container["volumeMounts"])
    assert pod.flags["api-key-file"] == f"{mounts['api-key']['mountPath']}/key"
    assert pod.flags["ssl-keyfile"] == f"{mounts['tls']['mountPath']}/tls.key"
    assert not any("subPath" in mount for mount in mounts.values())
    assert pod.body["metadata"]["annotations"]["oarlock.dev/scheme"] == "https"


def test_the_operators_pull_secrets_and_ca_bundle_reach_the_pods():
    world = World()
    world.settings = replace(SETTINGS, pull_secrets=("registry",), ca_configmap="roots")
    pod = world.run(1).member(0, 0)
    assert pod.body["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    mount = by_name(pod.container["volumeMounts"])["ca-bundle"]
    assert by_name(pod.container["env"])["SSL_CERT_FILE"]["value"] == f"{mount['mountPath']}/ca.crt"


def test_a_topology_key_binds_a_group_together_and_not_to_other_groups():
    world = World(replicas=2, group={"size": 2, "topologyKey": "rack"}).run(1)
    affinity = world.member(0, 1).body["spec"]["affinity"]["podAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["topologyKey"] == "rack"
    assert [pod.group for pod in world.pods.values() if selects(term["labelSelector"], pod.labels)] == [0, 0]


def test_a_gang_gets_a_pod_group_of_its_size():
    world = World(group={"size": 3, "gang": {"queue": "gpus"}}).run(1)
    for pod in world.pods.values():
        name = pod.body["metadata"]["annotations"]["scheduling.k8s.io/group-name"]
        assert world.objects["PodGroup", name]["spec"] == {"minMember": 3, "queue": "gpus"}
        assert pod.body["spec"]["schedulerName"] == "volcano"


def test_the_inference_pool_and_the_scale_selector_pick_the_leaders():
    world = World(
        replicas=2, group={"size": 2}, network={"inferencePool": {"endpointPickerName": "picker"}}
    ).settle()
    pool = world.objects["InferencePool", "chat"]["spec"]["selector"]
    assert [pod for pod in world.pods.values() if selects(pool, pod.labels)] == world.serving()
    assert dict(term.split("=") for term in world.status["selector"].split(",")) == pool["matchLabels"]


def test_workers_find_only_their_present_leader():
    world = World(replicas=2, group={"size": 2}).settle()
    world.answers_take_s = 100
    world.delete(world.member(0, 0))
    address = by_name(world.run(3).member(0, 1).container["env"])["GROUP_LEADER"]["value"]
    service = world.objects["Service", address.removesuffix(".team.svc")]["spec"]
    found = [pod for pod in world.pods.values() if service["selector"].items() <= pod.labels.items()]
    assert found == [world.member(0, 0)] and service["publishNotReadyAddresses"]


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


def admits(world, target, port, namespace, labels):
    """What the NetworkPolicy specification says of a connection from a pod to `target`."""

    def is_peer(peer):
        if "namespaceSelector" in peer:
            in_scope = selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
        else:
            in_scope = namespace == "team"
        return in_scope and selects(peer.get("podSelector", {}), labels)

    policies = [body["spec"] for (kind, _), body in world.objects.items() if kind == "NetworkPolicy"]
    applying = [policy for policy in policies if selects(policy["podSelector"], target.labels)]
    return not applying or any(
        (not rule.get("from") or any(map(is_peer, rule["from"])))
        and (not rule.get("ports") or port in [entry["port"] for entry in rule["ports"]])
        for policy in applying
        for rule in policy["ingress"]
    )


@pytest.mark.parametrize(
    ("api_from", "api_clients"),
    [
        (None, {"other group", "operator", "lookalike", "gateway"}),
        ([{"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "gateway"}}}], {"gateway"}),
        ([], set()),
    ],
)
def test_network_policies_open_each_port_to_its_own_users(api_from, api_clients):
    world = World(replicas=2, group={"size": 2}, network={"apiFrom": api_from}).settle()
    operator = {"app.kubernetes.io/name": "oarlock-operator"}
    sources = {
        "own group": ("team", world.member(0, 1).labels),
        "other group": ("team", world.member(1, 1).labels),
        "operator": ("system", operator),
        "lookalike": ("elsewhere", operator | world.member(0, 1).labels),
        "gateway": ("edge", {"app": "gateway"}),
    }

    def reaching(port):
        return {name for name, source in sources.items() if admits(world, world.member(0, 0), port, *source)}

    assert reaching(29501) == reaching(43210) == {"own group"}
    assert reaching(8001) == {"own group", "operator"}
    assert reaching(8000) == {"own group"} | api_clients


def container(name, **state):
    return {"name": name, "state": state}


@pytest.mark.parametrize(
    ("status", "ended"),
    [
        ({"phase": "Running", "containerStatuses": [container("sidecar", terminated={"exitCode": 1})]}, None),
        (
            {
                "phase": "Running",
                "containerStatuses": [
                    container("engine", terminated={"exitCode": 137, "reason": "OOMKilled"})
                ],
            },
            Cause("OOMKilled", "", 137),
        ),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "Low on disk."},
            Cause("Evicted", "Low on disk."),
        ),
        (
            {"phase": "Failed", "initContainerStatuses": [container("fetch", terminated={"exitCode": 2})]},
            Cause("Error", "container fetch exited with code 2"),
        ),
    ],
)
def test_a_pod_has_ended_when_its_engine_has_or_never_will_start(status, ended):
    assert Pod.from_json({"metadata": {"name": "a", "uid": "b"}, "spec": {}, "status": status}).ended == ended


def test_a_claim_that_the_scheduler_misses_is_named():
    world = World(nodes=0).run(2)
    observed = world.observe()
    words = 'persistentvolumeclaim "models" not found. preemption: 0/3 nodes are available'
    pods = {name: replace(pod, unschedulable=words) for name, pod in observed.pods.items()}
    world.observe = lambda: replace(observed, pods=pods)
    message = world.run(1).condition("Stalled").message
    assert message.endswith('"models" not found. Create the claim, or correct model.claimName.')


def test_an_autoscalers_taint_counts_as_a_cordon():
    assert Node.from_json({"spec": {"taints": [{"key": "karpenter.sh/disrupted"}]}}).cordoned
    assert not Node.from_json({"spec": {"taints": [{"key": "nvidia.com/gpu"}]}}).cordoned
