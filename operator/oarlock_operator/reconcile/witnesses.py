"""Evidence from the kubelets: their nodes' Leases, and their events."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from oarlock_operator.kube.client import REQUEST_ERRORS, Client
from oarlock_operator.plan.observed import Pod
from oarlock_operator.spec.base import Json

logger = logging.getLogger(__name__)

_OVERDUE_S = 11  # Kubelets renew every 10 s, with a little jitter.
_ALL_QUIET_S = 14  # If none has for this long, the fault lies with the control plane or the watch.
_RETRY_S = 1
_REREAD_EVENTS_S = 10
_EVENT_LISTS_PER_PASS = 4


class NodeLeases:
    """Times each node's renewals on this process's clock, since a node's own may be set differently.

    A standby does so too, so a node that takes the acting operator along is found as soon as any other.
    """

    def __init__(self, client: Client, clock: Callable[[], float] = time.monotonic) -> None:
        self._client, self._clock = client, clock
        self._renewals: dict[str, tuple[str | None, float]] = {}  # What it says, and since when.

    async def run(self) -> None:
        while True:
            try:
                async for event in self._client.watch("Lease", "kube-node-lease", _ALL_QUIET_S):
                    self.hear(event)
            except REQUEST_ERRORS as error:
                logger.warning("Could not watch the nodes' Leases: %r", error)
                self._renewals.clear()  # The kubelets may have been shut out as well.
            await asyncio.sleep(_RETRY_S)

    def hear(self, event: Json) -> None:
        lease, now = event["object"], self._clock()
        node, renewal = lease["metadata"]["name"], lease["spec"].get("renewTime")
        before, since = self._renewals.setdefault(node, (renewal, now))
        if event["type"] == "DELETED":
            del self._renewals[node]
        elif renewal != before:
            if now - since > _OVERDUE_S and self._most_are_overdue(now):
                # It is the first to return from a fault that they shared, so all get their time afresh.
                self._renewals = {other: (text, now) for other, (text, _) in self._renewals.items()}
            self._renewals[node] = renewal, now

    def still_s(self, nodes: Iterable[str]) -> dict[str, float]:
        """The age of each of these Leases that has missed a renewal which the other nodes have made."""
        now = self._clock()
        ages = {node: now - self._renewals[node][1] for node in nodes if node in self._renewals}
        return {node: age for node, age in ages.items() if age > _OVERDUE_S and self._is_left_behind(node)}

    def _most_are_overdue(self, now: float) -> bool:
        return 2 * sum(now - at > _OVERDUE_S for _, at in self._renewals.values()) > len(self._renewals)

    def _is_left_behind(self, node: str) -> bool:
        """By most of the nodes that were alive with it: the control plane's own renew in any partition."""
        last_at = self._renewals[node][1]
        renewed = [
            at > last_at + _OVERDUE_S
            for other, (_, at) in self._renewals.items()
            if other != node and at > last_at - _OVERDUE_S
        ]
        return 2 * sum(renewed) > len(renewed)


class PodWarnings:
    """The last word about each pod that is slow to set up, if it is a warning."""

    def __init__(self, client: Client) -> None:
        self.messages: dict[str, str] = {}
        self._client = client
        self._read_at: dict[str, float] = {}

    async def refresh(self, namespace: str, pods: list[Pod]) -> None:
        names, now = {pod.name for pod in pods}, time.monotonic()
        self.messages = {name: text for name, text in self.messages.items() if name in names}
        self._read_at = {name: at for name, at in self._read_at.items() if name in names}
        pods = sorted(pods, key=lambda pod: self._read_at.get(pod.name, 0))
        for pod in pods[:_EVENT_LISTS_PER_PASS]:
            if now - self._read_at.get(pod.name, -_REREAD_EVENTS_S) < _REREAD_EVENTS_S:
                break
            self._read_at[pod.name] = now
            selector = f"involvedObject.uid={pod.uid},reason!=FailedScheduling,reason!=Scheduled"
            events, _ = await self._client.list("Event", namespace, fieldSelector=selector)
            last = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
            self.messages[pod.name] = last.get("message", "") if last.get("type") == "Warning" else ""
