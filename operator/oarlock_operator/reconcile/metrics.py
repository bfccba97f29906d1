"""The operator's Prometheus metrics."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from oarlock_operator.manifests.names import Owner
from oarlock_operator.plan.actions import Plan
from oarlock_operator.reconcile.listener import Listener
from oarlock_operator.spec.status import Phase, Status

_PREFIX = "oarlock_operator"
_LABELS = ["namespace", "deployment"]
# A rate misses the first rise of a series that is born at 1, so the usual ones start at 0.
_RANK_REASONS = ("Exited", "Raised", "Frozen", "Stalled", "Unreachable")
_POD_REASONS = ("PodLost", "NodeLost", "OutOfMemory")
_USUAL_RESTARTS = [
    *((reason, remedy) for reason in _RANK_REASONS for remedy in ("RestartInPlace", "RecreateGroup")),
    *((reason, remedy) for reason in _POD_REASONS for remedy in ("ReplacePod", "RecreateGroup")),
]

Snapshot = tuple[Owner, int, Status, Listener]  # The int is spec.replicas.


class Metrics(Collector):
    def __init__(self, leading: Callable[[], bool], snapshots: Callable[[], Iterable[Snapshot]]) -> None:
        self.registry = registry = CollectorRegistry()
        self._snapshots = snapshots
        self._restarts = Counter(
            f"{_PREFIX}_restarts",
            "Failures that restarted a group's ranks.",
            [*_LABELS, "reason", "remedy"],
            registry=registry,
        )
        self._recovery = Histogram(
            f"{_PREFIX}_recovery_seconds",
            "Time from a failure's detection until its group was ready again.",
            [*_LABELS, "remedy"],
            buckets=(0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800),
            registry=registry,
        )
        self._errors = Counter(
            f"{_PREFIX}_reconcile_errors", "Passes that failed.", _LABELS, registry=registry
        )
        self.pass_seconds = Histogram(f"{_PREFIX}_reconcile_seconds", "Length of a pass.", registry=registry)
        Gauge(f"{_PREFIX}_leader", "Whether this replica acts.", registry=registry).set_function(leading)
        ProcessCollector(registry=registry)
        registry.register(self)

    def introduce(self, owner: Owner) -> None:
        self._errors.labels(owner.namespace, owner.name)
        for reason, remedy in _USUAL_RESTARTS:
            self._restarts.labels(owner.namespace, owner.name, reason, remedy)
            self._recovery.labels(owner.namespace, owner.name, remedy)

    def forget(self, owner: Owner) -> None:
        for metric in (self._restarts, self._recovery, self._errors):
            metric.remove_by_labels({"namespace": owner.namespace, "deployment": owner.name})

    def count(self, owner: Owner, plan: Plan) -> None:
        for failure in plan.failed:
            self._restarts.labels(owner.namespace, owner.name, failure.reason, failure.remedy).inc()
        for failure in plan.recovered:
            self._recovery.labels(owner.namespace, owner.name, failure.remedy).observe(
                failure.recovery_seconds or 0
            )

    @contextlib.contextmanager
    def measuring(self, owner: Owner) -> Iterator[None]:
        with self.pass_seconds.time(), self._errors.labels(owner.namespace, owner.name).count_exceptions():
            yield

    def collect(self) -> Iterable[GaugeMetricFamily]:
        def family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, labels=[*_LABELS, *labels])

        desired = family("desired_groups", "spec.replicas.")
        groups = family("groups", "Groups in each phase.", "phase")
        conditions = family("condition", "Whether a condition holds.", "type")
        ages = family("heartbeat_age_seconds", "Age of the oldest rank heartbeat of a group.", "group")
        for owner, replicas, status, listener in self._snapshots():
            labels = [owner.namespace, owner.name]
            desired.add_metric(labels, replicas)
            for phase in get_args(Phase):
                groups.add_metric([*labels, phase], sum(group.phase == phase for group in status.groups))
            for condition in status.conditions:
                conditions.add_metric([*labels, condition.type], condition.status == "True")
            for group in status.groups:
                if group.phase in ("Ready", "Recovering") and (
                    line := listener.lines.get(group.members[0].pod)
                ):
                    ages.add_metric([*labels, str(group.index)], line.heartbeat_age_s())
        return [desired, groups, conditions, ages]
