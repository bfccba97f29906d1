"""`kubectl describe` and the API server alone tell a person what is wrong."""

import os
import shutil

import pytest
import yaml

from support.cluster import ROOT, CommandFailed, run, until
from support.deployment import MODEL, Deployment, manifest

pytestmark = pytest.mark.cluster

# A name, what is wrong with its spec, and the words that must explain it.
BROKEN = {
    "no-room": (
        {"engine": {"resources": {"limits": {"example.com/absent": 1}}}},
        "Insufficient example.com/absent",
    ),
    "no-image": ({"engine": {"image": "localhost/absent-image:1"}}, "localhost/absent-image:1"),
    "no-claim": ({"model": {"name": MODEL, "claimName": "absent-claim", "path": "smollm2"}}, "absent-claim"),
    "no-key": ({"engine": {"apiKeySecretRef": {"name": "absent-key", "key": "key"}}}, "absent-key"),
    "no-token": (
        {"model": {"name": MODEL, "tokenSecretRef": {"name": "absent-token", "key": "t"}}},
        "absent-token",
    ),
    "bad-flag": ({"engine": {"args": ["--absent-flag"]}}, "--absent-flag"),
    "bad-model": ({"model": {"name": "/absent-model"}}, "/absent-model"),
}


@pytest.fixture(scope="module")
def broken(cluster):
    cluster.apply(*(manifest(name, **spec) for name, (spec, _) in BROKEN.items()))


@pytest.mark.parametrize("name", BROKEN)
def test_describe_names_the_cause(cluster, broken, name):
    deployment, (_, cause) = Deployment(cluster, name), BROKEN[name]

    def explained():
        return any(cause in each["message"] for each in deployment.status().get("conditions", []))

    until(f"a condition that says {cause!r}", explained)

    assert cause in deployment.describe().split("\nStatus:")[1]
    assert deployment.condition("Ready")["status"] == "False"


@pytest.mark.parametrize("name", ["bad-flag", "bad-model"])
def test_a_permanent_error_stalls(cluster, broken, name):
    cluster.kubectl("wait", "--for=condition=Stalled", f"idep/{name}", "--timeout=120s")


def test_weights_are_read_from_the_claim_once_it_exists(cluster, broken, machines, tmp_path):
    shutil.copytree(os.environ["OARLOCK_TEST_WEIGHTS"], tmp_path / "smollm2")
    run("chmod", "-R", "a+rX", tmp_path)
    size, terms = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    volume = {"capacity": size, "hostPath": {"path": str(tmp_path)}, **terms}
    claim = {"resources": {"requests": size}, **terms}

    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        cluster.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": "absent-claim"}, "spec": spec})

    deployment = Deployment(cluster, "no-claim").ready()
    assert deployment.answer()
    assert "/models/smollm2" in str(deployment.member(0)["spec"]["containers"])


@pytest.mark.parametrize(
    ("name", "spec", "advice"),
    [
        ("x" * 63, {}, "at most 48 characters"),
        (
            "idle",
            {"group": {"ranksPerPod": 2}, "engine": {"resources": {"limits": {"nvidia.com/gpu": 8}}}},
            "would sit idle",
        ),
        ("flag", {"engine": {"args": ["--tensor_parallel_size=2"]}}, "use group.size"),
        ("stuck", {"rollout": {"maxSurge": 0}}, "cannot both be 0"),
        ("typo", {"replica": 2}, "unknown field.*replica"),
    ],
)
def test_a_bad_spec_is_refused_with_advice(cluster, name, spec, advice):
    with pytest.raises(CommandFailed, match=advice):
        cluster.apply(manifest(name, **spec))


def test_the_api_server_accepts_every_example(cluster):
    found = [
        each
        for path in (ROOT / "examples").rglob("*.yaml")
        for each in yaml.safe_load_all(path.read_text())
        if each.get("kind") == "InferenceDeployment"
    ]
    accepted = cluster.kubectl("apply", "--dry-run=server", "--filename=-", stdin=yaml.safe_dump_all(found))
    assert len(accepted.splitlines()) == 3


def test_explain_documents_fields(cluster):
    assert "tensor-parallel size" in " ".join(cluster.kubectl("explain", "idep.spec.group.size").split())
