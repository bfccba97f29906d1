"""The alert rules under promtool, which `make test-cluster` installs."""

import pytest
import yaml

from support.cluster import CHART, run

pytestmark = pytest.mark.cluster

CHAT = 'namespace="team",deployment="chat"'
DESIRED = f"desired_groups{{{CHAT}}}"
READY = f'groups{{{CHAT},phase="Ready"}}'
STALLED = f'condition{{{CHAT},type="Stalled"}}'
DEGRADED = f'condition{{{CHAT},type="Degraded"}}'
ERRORS = f"reconcile_errors_total{{{CHAT}}}"
HEALTHY = {"leader": "1x60", DESIRED: "2x60", READY: "2x60", STALLED: "0x60", DEGRADED: "0x60"}


def restarts(reason):
    return f'restarts_total{{{CHAT},reason="{reason}"}}'


# One sample a minute, in promtool's notation, and the alerts that fire after an hour.
CASES = {
    "healthy": ({}, []),
    "all groups down": ({READY: "2x50 0x9"}, ["OarlockNoGroupReady"]),
    "a short outage": ({READY: "2x58 0 0"}, []),
    "a long first start": ({READY: "0x60"}, []),
    "scaled to zero": ({READY: "2x30 0x29", DESIRED: "2x30 0x29"}, []),
    "stalled": ({STALLED: "0x50 1x9"}, ["OarlockStalled"]),
    "degraded": ({DEGRADED: "0x40 1x19"}, ["OarlockDegraded"]),
    "briefly degraded": ({DEGRADED: "0x50 1x9"}, []),
    "restarts": ({restarts("Exited"): "5x50 8x9"}, ["OarlockRestartsRepeat"]),
    "restarts for new reasons": (
        {restarts("Exited"): "_x50 2x10", restarts("Frozen"): "_x55 1x5"},
        ["OarlockRestartsRepeat"],
    ),
    "old restarts": ({restarts("Exited"): "0x10 9x49"}, []),
    "no leader": ({"leader": "1x50 0x9"}, ["OarlockOperatorDown"]),
    "no operator": ({"leader": "1x50 stale"}, ["OarlockOperatorDown"]),
    "failing": ({ERRORS: "0+3x60"}, ["OarlockReconcileFailing"]),
    "one error": ({ERRORS: "0x50 1x9"}, []),
}


@pytest.mark.parametrize("case", CASES)
def test_just_the_right_alerts_fire(case, tmp_path):
    series, firing = CASES[case]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
    }
    inputs = [
        {"series": f"oarlock_operator_{name}", "values": values}
        for name, values in (HEALTHY | series).items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    path = tmp_path / "test.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(CHART / "files" / "rules.yaml")], "tests": [test]}))

    assert "SUCCESS" in run("promtool", "test", "rules", path)
