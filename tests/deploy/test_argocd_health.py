"""Argo CD's health check under Lua 5.1, the version that Argo CD embeds. `make test-cluster` installs it."""

import json

import pytest
import yaml

from support.cluster import ROOT, run

pytestmark = pytest.mark.cluster


def to_lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {to_lua(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(to_lua, value)) + "}"
    return json.dumps(value)


def health(resource):
    (script,) = yaml.safe_load((ROOT / "examples" / "argocd" / "health.yaml").read_text())["data"].values()
    program = f"obj = {to_lua(resource)}\nlocal h = (function()\n{script}\nend)()\nprint(h.status, h.message)"
    return tuple(run("lua5.1", "-", stdin=program).strip().split("\t"))


def resource(*holding, generation=2):
    conditions = [
        {"type": kind, "status": str(kind in holding), "message": f"about {kind}"}
        for kind in ("Ready", "Reconciling", "Degraded", "Stalled")
    ]
    return {
        "metadata": {"generation": generation},
        "status": {"observedGeneration": 2, "conditions": conditions},
    }


@pytest.mark.parametrize(
    ("holding", "status", "cause"),
    [
        (["Ready"], "Healthy", "Ready"),
        ([], "Progressing", "Ready"),
        (["Reconciling"], "Progressing", "Reconciling"),
        (["Reconciling", "Degraded"], "Degraded", "Degraded"),
        (["Degraded", "Stalled"], "Degraded", "Stalled"),
    ],
)
def test_conditions_give_the_health_and_its_message(holding, status, cause):
    assert health(resource(*holding)) == (status, f"about {cause}")


@pytest.mark.parametrize(
    "unseen",
    [{"metadata": {"generation": 1}}, resource("Ready", generation=3), resource("Stalled", generation=3)],
)
def test_a_spec_that_the_operator_has_not_seen_is_progressing(unseen):
    assert health(unseen)[0] == "Progressing"
