"""Evidence that is fetched only when `plan` asks for it: node Leases, and the kubelet's events."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Mapping

from oarlock_operator.kube.client import REQUEST_ERRORS, Client
from oarlock_operator.plan.observed import Node, Pod

POLL_S = 2
# Kubelets renew every 10 s. If none has for this long, the fault lies with the control plane.
_ALL_QUIET_S = 14
_CONTROL_NODES = 3
_REREAD_EVENTS_S = 10
_EVENT_LISTS_PER_PASS = 4


class NodeLeases:
    """Measures how long a suspect node's Lease stands still while other nodes renew theirs."""

    def __init__(self, client: Client, nodes: Mapping[str, Node]) -> None:
        self.still_s: dict[str, float] = {}
        self._client, self._nodes = client, nodes
        self._renewals: dict[str, str | None] = {}
        self._all_quiet_s = 0.0
        self._slots = asyncio.Semaphore(16)

    async def run(self, suspects: Callable[[], set[str]]) -> None:
        while True:
            await asyncio.gather(self.poll(suspects()), asyncio.sleep(POLL_S))

    async def poll(self, suspects: Collection[str]) -> None:
        """Each call counts as POLL_S, however long the operator or the API server was away."""
        if not suspects:
            self.still_s, self._renewals, self._all_quiet_s = {}, {}, 0
            return
        others = (name for name, node in self._nodes.items() if node.ready and name not in suspects)
        asked = [*suspects, *sorted(others, key=hash)[:_CONTROL_NODES]]
        before = self._renewals
        now = self._renewals = dict(zip(asked, await asyncio.gather(*map(self._renewal, asked)), strict=True))
        compared = {name: now[name] == before[name] for name in asked if now[name] and before.get(name)}
        self._all_quiet_s = self._all_quiet_s + POLL_S if all(compared.values()) else 0
        self.still_s = {
            name: self.still_s.get(name, 0) + POLL_S
            for name in suspects
            if compared.get(name) and self._all_quiet_s < _ALL_QUIET_S
        }

    async def _renewal(self, node: str) -> str | None:
        with contextlib.suppress(*REQUEST_ERRORS):
            async with self._slots, asyncio.timeout(POLL_S):
                lease = await self._client.get("Lease", "kube-node-lease", node)
                return lease["spec"].get("renewTime") if lease else None
        return None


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
