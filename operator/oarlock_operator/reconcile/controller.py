"""Observes, plans and applies, for as long as this replica holds the Lease."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import cast

from oarlock_operator.kube.client import OPTIONAL_KINDS, OWNED_KINDS, REQUEST_ERRORS, ApiError, Client
from oarlock_operator.kube.election import Election
from oarlock_operator.kube.store import Key, Store
from oarlock_operator.manifests.names import DEPLOYMENT_LABEL, Owner, Settings
from oarlock_operator.plan import plan
from oarlock_operator.plan.actions import Plan
from oarlock_operator.plan.observed import Cause, Node, Observed, Pod
from oarlock_operator.reconcile.listener import Listener, new_session
from oarlock_operator.reconcile.metrics import Metrics, Snapshot
from oarlock_operator.reconcile.queue import Queue
from oarlock_operator.reconcile.witnesses import NodeLeases, PodWarnings
from oarlock_operator.reconcile.writer import MAX_WRITES, Deposed, Writer
from oarlock_operator.spec.base import KIND, Json
from oarlock_operator.spec.resource import Spec

logger = logging.getLogger(__name__)

_RESYNC_S = 120
_MIN_RESYNC_S = 5
_CHECK_S = 0.25
_RETRY_REFUSED_S = 5


@dataclass
class _Tracked:
    """What is at hand about one deployment between passes. All of it can be found out again."""

    owner: Owner
    writer: Writer
    listener: Listener
    warnings: PodWarnings
    refusals: list[Cause] = field(default_factory=list)
    replicas: int = 0
    plan: Plan | None = None


def _digest(body: Json) -> object:
    if body["kind"] == "Pod":
        return Pod.from_json(body)
    if body["kind"] == "Node":
        return Node.from_json(body)
    return body | {"metadata": {k: v for k, v in body["metadata"].items() if k != "managedFields"}}


class Controller:
    def __init__(
        self, client: Client, election: Election, settings: Settings, namespaces: Sequence[str]
    ) -> None:
        self._client, self._election, self._settings, self._namespaces = (
            client,
            election,
            settings,
            namespaces,
        )
        self._acting = False
        self._resync_wanted = False
        self._tracked: dict[str, _Tracked] = {}
        self._nodes: dict[str, Node] = {}
        self._leases = NodeLeases(client)
        self._queue = Queue(self._reconcile)
        self._streams = new_session()
        self._write_slots = asyncio.Semaphore(MAX_WRITES)
        self.store = Store(_digest, self._changed)
        self.metrics = Metrics(lambda: election.held, self._snapshots)

    def resync_soon(self) -> None:
        self._resync_wanted = True

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._election.run())
                tasks.create_task(self._leases.run())
                tasks.create_task(self._follow_election())
        finally:
            await self._stand_down()
            await self._streams.close()
            await self._election.resign()

    async def _follow_election(self) -> None:
        listed_at = 0.0
        while True:
            await asyncio.sleep(_CHECK_S)
            held = self._election.held
            if self._acting and not held:
                logger.warning("No longer holding the Lease; standing by")
                await self._stand_down()
            # A standby lists too, or the deletions that it remembers would pile up.
            urgent = held and self._resync_wanted
            due = time.monotonic() - listed_at > (_MIN_RESYNC_S if urgent else _RESYNC_S)
            if not due and (self._acting or not held):
                continue
            try:
                await self._resync()
            except REQUEST_ERRORS as error:
                logger.warning("Could not list the cluster's objects: %r", error)
                self._resync_wanted = True
                await asyncio.sleep(1)
                continue
            listed_at = time.monotonic()
            # Only now: a pod that the cache merely lacks would be taken for a lost one.
            if held and not self._acting:
                logger.info("Holding the Lease; acting")
                self._acting = True
                self._wake_all()

    async def _resync(self) -> None:
        self._resync_wanted = False
        self.store.replace("Node", None, *await self._client.list("Node", None))
        scopes: list[str | None] = [*self._namespaces] or [None]
        for namespace in scopes:
            self.store.replace(KIND, namespace, *await self._client.list(KIND, namespace))
            for kind in (*OWNED_KINDS, *OPTIONAL_KINDS):
                try:
                    listed = await self._client.list(kind, namespace, labelSelector=DEPLOYMENT_LABEL)
                except ApiError as error:
                    if kind not in OPTIONAL_KINDS or error.status not in (403, 404):
                        raise
                else:
                    self.store.replace(kind, namespace, *listed)

    async def _stand_down(self) -> None:
        self._acting = False
        await self._queue.close()
        for uid in list(self._tracked):
            self._forget(uid)

    def _forget(self, uid: str) -> None:
        if tracked := self._tracked.pop(uid, None):
            tracked.listener.listen_to([])
            self.metrics.forget(tracked.owner)

    def _changed(self, key: Key, owner: str | None, value: object) -> None:
        if key[0] == "Node":
            if isinstance(value, Node):
                self._nodes[key[2]] = value
            else:
                self._nodes.pop(key[2], None)
            self._wake_all()
        elif owner:
            self._wake(owner)

    def _wake(self, uid: str) -> None:
        if self._acting:
            self._queue.add(uid)

    def _wake_all(self) -> None:
        for uid in self.store.owners():
            self._wake(uid)

    def _snapshots(self) -> Iterator[Snapshot]:
        for tracked in self._tracked.values():
            if tracked.plan:
                yield tracked.owner, tracked.replicas, tracked.plan.status, tracked.listener

    def _track(self, metadata: Json) -> _Tracked:
        uid = metadata["uid"]
        if uid not in self._tracked:
            owner = Owner(metadata["name"], metadata["namespace"], uid)
            writer = Writer(self._client, self.store, owner, lambda: self._election.held, self._write_slots)
            listener = Listener(self._streams, lambda: self._wake(uid))
            self._tracked[uid] = _Tracked(owner, writer, listener, PodWarnings(self._client))
            self.metrics.introduce(owner)
        return self._tracked[uid]

    async def _reconcile(self, uid: str) -> float | None:
        owned = self.store.owned_by(uid)
        deployment = next((cast(Json, value) for key, value in owned.items() if key[0] == KIND), None)
        if deployment is None or "deletionTimestamp" in deployment["metadata"]:
            self._forget(uid)  # The garbage collector removes all that it owned.
            return None
        tracked = self._track(deployment["metadata"])
        with self.metrics.measuring(tracked.owner), contextlib.suppress(Deposed):
            return await self._pass(tracked, deployment, owned)
        return 1

    async def _pass(self, tracked: _Tracked, deployment: Json, owned: dict[Key, object]) -> float:
        spec, writer = Spec.model_validate(deployment["spec"]), tracked.writer
        pods = {key[2]: pod for key, pod in owned.items() if isinstance(pod, Pod)}
        observed = Observed(
            owner=tracked.owner,
            generation=deployment["metadata"]["generation"],
            settings=self._settings,
            status=deployment.get("status", {}),
            pods=pods,
            objects={
                (k[0], k[2]): body for k, body in owned.items() if isinstance(body, dict) and k[0] != KIND
            },
            nodes=self._nodes,
            contacts=tracked.listener.contacts(),
            api_heard_s=self._election.renewed_s,
            lease_still_s=self._leases.still_s({pod.node for pod in pods.values() if pod.node}),
            warnings=tracked.warnings.messages,
            refusals=tracked.refusals,
        )
        decided = plan(spec, observed, datetime.now(UTC))
        status = decided.status.to_json()
        if status != observed.status and not await writer.write_status(deployment, status):
            return 1  # The watch brings the newer version sooner.
        tracked.plan, tracked.replicas = decided, spec.replicas
        tracked.listener.listen_to(decided.listen_to)
        self.metrics.count(tracked.owner, decided)
        try:
            refusals = await writer.apply(decided.actions)
        finally:
            if self._election.held:
                await asyncio.gather(*map(writer.post, decided.events))
        if bool(refusals) != bool(tracked.refusals):
            self._wake(tracked.owner.uid)
        tracked.refusals = refusals
        await tracked.warnings.refresh(tracked.owner.namespace, decided.unexplained)
        return _RETRY_REFUSED_S if refusals else decided.again_in_s
