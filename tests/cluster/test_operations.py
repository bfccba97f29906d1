"""Upgrades, failover, rights, GitOps and monitoring, around one pod that must never be replaced."""

import json
import os
import shutil
import signal

import pytest
import yaml

from support.cluster import CHART, CRD, OPERATOR, RELEASE, ROOT, CommandFailed, name_of, until
from support.deployment import Deployment, manifest
from support.prometheus import scraping

pytestmark = pytest.mark.cluster

SPEC = {"podTemplate": {"spec": {"securityContext": {"runAsUser": 54321, "runAsGroup": 54321}}}}


@pytest.fixture(scope="module")
def deployed(cluster, system):
    yield Deployment.create(cluster, "chat", **SPEC)
    system.install_chart("--reset-values")


@pytest.fixture
def chat(deployed):
    pods = deployed.ready().pod_names()
    yield deployed
    assert deployed.ready().pod_names() == pods, "the group was rolled"


def versions(chat):
    return {
        name: each["metadata"]["resourceVersion"] for name, each in (chat.owned() | {"": chat.get()}).items()
    }


def allowed(system, verb, resource, namespace):
    who = f"--as=system:serviceaccount:{system.namespace}:{OPERATOR}"
    try:
        return system.kubectl("auth", "can-i", verb, resource, f"--namespace={namespace}", who) == "yes\n"
    except CommandFailed:
        return False


def test_the_engine_runs_as_any_user_on_a_read_only_root_without_a_token(cluster, chat):
    script = "id -u; grep ' / ' /proc/mounts | cut -d' ' -f4 | cut -d, -f1; find /run -name token"
    assert chat.answer()
    assert cluster.kubectl("exec", name_of(chat.member(0)), "--", "sh", "-c", script).split() == [
        "54321",
        "ro",
    ]


def test_the_operators_image_has_no_torch(system):
    script = "import importlib.util as u; print([n for n in ('kopf', 'torch') if u.find_spec(n)])"
    assert system.kubectl("exec", f"deployment/{OPERATOR}", "--", "python", "-c", script) == "['kopf']\n"


def test_the_operator_reads_no_secret_and_writes_no_spec_or_node(cluster, system):
    assert allowed(system, "create", "pods", cluster.namespace)
    forbidden = [(verb, "secrets") for verb in ("get", "list", "watch")]
    forbidden += [(verb, kind) for verb in ("update", "patch") for kind in (CRD, "nodes")]
    assert [right for right in forbidden if allowed(system, *right, cluster.namespace)] == []


def test_every_dashboard_query_finds_data_in_a_real_prometheus(chat, machines, system, tmp_path):
    dashboard = json.loads((CHART / "files" / "dashboard.json").read_text())
    values = {"$namespace": chat.cluster.namespace, "$deployment": "chat", "$__rate_interval": "1m"}

    with scraping(system, tmp_path) as query:
        until("a first scrape", lambda: query("vllm:generation_tokens_total"))
        chat.signal_rank(0, signal.SIGKILL)
        for _ in range(2):
            chat.answer()
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                expression = target["expr"]
                for variable, value in values.items():
                    expression = expression.replace(variable, value)
                until(f"data for {expression}", lambda expression=expression: query(expression), 60)

        # The alerts' logic is tested with promtool; here, that their series exist under these names.
        for series in (
            'condition{type="Stalled"}',
            'condition{type="Degraded"}',
            'groups{phase="Ready"}',
            "leader == 1",
        ):
            until(series, lambda series=series: query(f"oarlock_operator_{series}"), 30)


def test_applying_again_and_a_failover_write_nothing(cluster, system, chat):
    until(
        "the group to settle",
        lambda: all("recoverySeconds" in each for each in chat.status().get("failures", [])),
    )
    before, first = versions(chat), system.acting_operator()
    (standby,) = (pod for pod in system.operator_pods() if name_of(pod) != name_of(first))

    assert cluster.apply(manifest("chat", **SPEC)).split()[-1] == "unchanged"
    system.kubectl("delete", "pod", name_of(first))
    assert name_of(system.acting_operator()) != name_of(first)
    chat.await_reconciling()

    assert [name for name, version in versions(chat).items() if before[name] != version] == [
        "PodDisruptionBudget/chat"
    ]
    assert not chat.get()["metadata"].get("finalizers")
    assert list(chat.get()["metadata"]["annotations"]) == ["kubectl.kubernetes.io/last-applied-configuration"]
    assert all(json.loads(line) for line in system.kubectl("logs", name_of(standby)).splitlines())


def test_the_standby_takes_over_from_a_frozen_operator_which_then_stands_down(system, chat, machines):
    system.await_operator()
    frozen = name_of(system.acting_operator())
    pid = int(machines("pids", frozen, "-n", system.namespace).split()[0])

    os.kill(pid, signal.SIGSTOP)
    try:
        chat.await_reconciling()
        successor = name_of(system.acting_operator())
    finally:
        os.kill(pid, signal.SIGCONT)

    def stood_down():
        reply = system.api.get(f"/api/v1/namespaces/{system.namespace}/pods/{frozen}:8080/proxy/metrics")
        return "oarlock_operator_leader 0.0" in reply.text

    until("the deposed operator to stand by", stood_down)
    assert name_of(system.acting_operator()) == successor != frozen


def test_edited_and_deleted_objects_come_back(cluster, chat):
    selector = cluster.get("service", "chat")["spec"]["selector"]
    names = set(chat.owned())

    cluster.kubectl(
        "patch", "service", "chat", '--patch={"spec": {"selector": {"oarlock.dev/deployment": "other"}}}'
    )
    until("the selector", lambda: cluster.get("service", "chat")["spec"]["selector"] == selector)
    cluster.kubectl("delete", "services,networkpolicies", f"--selector={chat.selector}", "--wait=false")
    until("the objects", lambda: set(chat.owned()) == names)


def test_an_object_of_someone_elses_is_not_taken_over(cluster):
    cluster.kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    before = cluster.get("service", "taken")

    taken = Deployment.create(cluster, "taken", replicas=0)

    until("Stalled", lambda: taken.condition("Stalled").get("status") == "True")
    assert "Service" in taken.condition("Stalled")["message"]
    taken.delete()
    assert cluster.get("service", "taken") == before


def test_an_upgrade_updates_the_crd_and_can_narrow_the_operator_to_one_namespace(
    cluster, system, chat, tmp_path
):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    path = chart / "files" / "inferencedeployments.yaml"
    crd = yaml.safe_load(path.read_text())
    crd["spec"]["names"]["shortNames"].append("upgraded")
    path.write_text(yaml.safe_dump(crd))
    before = chat.status()["restarts"]

    system.install_chart(
        "--set=engine.image.tag=next", f"--set=namespaces={{{cluster.namespace}}}", chart=chart
    )
    system.acting_operator()
    chat.await_reconciling()

    assert "upgraded" in cluster.get("crd", CRD)["spec"]["names"]["shortNames"]
    assert chat.status()["restarts"] == before
    assert allowed(system, "create", "pods", cluster.namespace)
    assert not allowed(system, "create", "pods", "default")


def test_uninstalling_keeps_deployments_and_kustomize_installs_too(cluster, system, chat, machines, tmp_path):
    def image(name, built):
        return dict(zip(("name", "newName", "newTag"), (name, *built.rsplit(":", 1)), strict=True))

    overlay = {
        "resources": [os.path.relpath(ROOT, tmp_path)],
        "images": [image(OPERATOR, system.operator_image), image("oarlock-engine", system.engine_image)],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    anywhere = "--namespace="

    system.helm("uninstall", RELEASE, "--wait")
    try:
        assert chat.answer()
        cluster.kubectl("apply", anywhere, "--kustomize", tmp_path)
        chat.await_reconciling()
    finally:
        install = ROOT / "install"
        files = [f"--filename={install / name}" for name in ("operator.yaml", "namespace.yaml")]
        cluster.kubectl("delete", anywhere, *files, "--ignore-not-found", "--wait=false")
