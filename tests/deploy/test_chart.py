"""These need helm and kubectl, which `make test-cluster` installs."""

import json
import os

import pytest
import yaml

from support.chart import of_kind, render
from support.cluster import CHART, ROOT, CommandFailed, run

pytestmark = pytest.mark.cluster

DIGEST = "sha256:" + "ab" * 32


def operator_pod(objects):
    (deployment,) = of_kind(objects, "Deployment")
    return deployment["spec"]["template"]["spec"]


def images(objects):
    (container,) = operator_pod(objects)["containers"]
    return container["image"], next(
        each["value"] for each in container["env"] if each["name"] == "ENGINE_IMAGE"
    )


def test_the_chart_passes_lint():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART)


def test_the_crd_is_the_generated_one_and_outlives_the_release():
    (crd,) = of_kind(render(), "CustomResourceDefinition")
    assert crd["spec"] == yaml.safe_load((ROOT / "crds" / "inferencedeployments.yaml").read_text())["spec"]
    assert crd["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert not of_kind(render({"crd": {"install": False}}), "CustomResourceDefinition")


@pytest.mark.parametrize(
    ("image", "reference"),
    [
        ({"repository": "mirror:5000/a", "tag": "v1"}, "mirror:5000/a:v1"),
        ({"repository": "a", "tag": 20260102}, "a:20260102"),
        ({"repository": "a", "tag": "v1", "digest": DIGEST}, f"a@{DIGEST}"),
    ],
)
def test_images_are_named_by_tag_or_digest(image, reference):
    assert images(render({"operator": {"image": image}, "engine": {"image": image}})) == (
        reference,
        reference,
    )


def test_pull_secrets_and_a_ca_bundle_reach_the_operator_and_the_engines():
    pod = operator_pod(render({"imagePullSecrets": ["mirror"], "engine": {"caBundleConfigMap": "trust"}}))
    assert pod["imagePullSecrets"] == [{"name": "mirror"}]
    assert {"--engine-pull-secret=mirror", "--engine-ca-configmap=trust"} <= set(pod["containers"][0]["args"])


def test_placement_values_reach_the_pod():
    placement = {
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "high",
    }
    assert placement.items() <= operator_pod(render({"operator": placement})).items()


def test_an_operator_limited_to_namespaces_has_only_nodes_cluster_wide():
    objects = render({"namespaces": ["team", "2026"], "rbac": {"aggregate": False}})
    (cluster_wide,) = of_kind(objects, "ClusterRole")
    assert [rule["resources"] for rule in cluster_wide["rules"]] == [["nodes"]]
    bound_in = {binding["metadata"]["namespace"] for binding in of_kind(objects, "RoleBinding")}
    assert bound_in == {"team", "2026", "kube-node-lease", "oarlock-system"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"operator": {"replica": 1}}, "replica"),
        ({"engine": {"image": {"digest": "abc"}}}, "digest"),
        ({"engine": {"image": {"repository": "engine:v1"}}}, "repository"),
        ({"engine": {"image": {"tag": 1.1}}}, "tag"),
        ({"namespaces": "team"}, "namespaces"),
    ],
)
def test_the_schema_refuses_a_mistaken_value_by_name(values, named):
    with pytest.raises(CommandFailed, match=named):
        render(values)


def test_monitoring_objects_are_optional_and_whole():
    assert not {"PodMonitor", "PrometheusRule", "ConfigMap"} & {each["kind"] for each in render()}
    rules = {"enabled": True, "runbookUrl": "https://wiki.example.com/runbook"}
    objects = render({"monitoring": {"rules": rules, "dashboard": {"enabled": True}}})

    (dashboard,), (rule,) = of_kind(objects, "ConfigMap"), of_kind(objects, "PrometheusRule")
    assert json.loads(dashboard["data"]["oarlock.json"]) == json.loads(
        (CHART / "files" / "dashboard.json").read_text()
    )
    annotations = rule["spec"]["groups"][0]["rules"][0]["annotations"]
    assert annotations["runbook_url"] == "https://wiki.example.com/runbook#no-group-is-ready"
    assert "{{ $labels.deployment }}" in annotations["summary"]


def test_the_kustomize_install_is_current():
    rendered = run(ROOT / "tools" / "render-install")
    committed = (ROOT / "install" / "operator.yaml").read_text()
    assert list(yaml.safe_load_all(committed)) == list(yaml.safe_load_all(rendered)), (
        "run `make generate-install`"
    )


def test_a_kustomize_overlay_replaces_both_images(tmp_path):
    replaced = [
        {"name": f"oarlock-{part}", "newName": f"mirror/{part}", "newTag": "v2"}
        for part in ("operator", "engine")
    ]
    overlay = {"resources": [os.path.relpath(ROOT, tmp_path)], "images": replaced}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    objects = list(yaml.safe_load_all(run("kubectl", "kustomize", tmp_path)))
    assert images(objects) == ("mirror/operator:v2", "mirror/engine:v2")


def test_the_gitops_examples_give_values_that_the_chart_takes():
    def example(path, kind):
        return of_kind(yaml.safe_load_all((ROOT / "examples" / path).read_text()), kind)[0]["spec"]

    argo = example("argocd/applications.yaml", "Application")["source"]["helm"]["valuesObject"]
    flux = example("flux/oarlock.yaml", "HelmRelease")["values"]
    for values in (argo, flux):
        assert all(image.startswith("registry.example.com/") for image in images(render(values)))
