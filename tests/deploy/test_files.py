"""What can be checked of the chart and the examples without their tools."""

import re
import tomllib

import pytest
import yaml

from oarlock_operator.spec.resource import Spec
from support.cluster import CHART, ROOT

DEPLOYMENTS = [
    each
    for path in sorted((ROOT / "examples").rglob("*.yaml"))
    for each in yaml.safe_load_all(path.read_text())
    if each.get("kind") == "InferenceDeployment"
]


def test_the_charts_crd_is_current():
    name = "inferencedeployments.yaml"
    assert (CHART / "files" / name).read_text() == (ROOT / "crds" / name).read_text(), "run `make generate`"


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("example", DEPLOYMENTS, ids=lambda example: example["metadata"]["name"])
def test_an_example_uses_only_fields_that_exist(example):
    assert (
        Spec.model_validate(example["spec"]).model_dump(by_alias=True, exclude_unset=True) == example["spec"]
    )


def test_every_alert_points_to_a_heading_of_the_runbook():
    headings = re.findall(r"^#+ (.+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE)
    (group,) = yaml.safe_load((CHART / "files" / "rules.yaml").read_text())["groups"]
    anchors = {heading.lower().replace(" ", "-") for heading in headings}
    assert {rule["annotations"]["runbook"] for rule in group["rules"]} <= anchors
