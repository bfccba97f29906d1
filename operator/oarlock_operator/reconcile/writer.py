"""Carries out a plan's actions."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from oarlock_operator.kube.client import REQUEST_ERRORS, RESOURCES, ApiError, Client
from oarlock_operator.kube.store import Store, owner_of
from oarlock_operator.manifests.names import SERVING_LABEL, Owner
from oarlock_operator.manifests.objects import group_secret
from oarlock_operator.plan.actions import (
    Action,
    Create,
    Delete,
    DeletePod,
    EnsureSecret,
    Event,
    LabelPod,
    Update,
)
from oarlock_operator.plan.observed import Cause
from oarlock_operator.spec.base import Json

logger = logging.getLogger(__name__)

# Writes in flight for one deployment, and for all. The gap keeps a slow one from starving the rest.
_WRITES_PER_DEPLOYMENT = 8
MAX_WRITES = 32
# Without these a pod would be open to everyone, or could not be made again.
_BEFORE_PODS = ("NetworkPolicy", "ControllerRevision")
_OVERLOADED = (429, 503, 504)


class Deposed(Exception):
    """Another replica may be acting by now."""


class Writer:
    def __init__(
        self,
        client: Client,
        store: Store,
        owner: Owner,
        may_act: Callable[[], bool],
        slots: asyncio.Semaphore,
    ) -> None:
        self._client, self._store, self._owner, self._may_act = client, store, owner, may_act
        self._all_slots, self._own_slots = slots, asyncio.Semaphore(_WRITES_PER_DEPLOYMENT)

    async def write_status(self, deployment: Json, status: Json) -> bool:
        """False if the resource has changed since it was read. Then the plan is void."""
        self._check_tenure()
        try:
            self._store.put(await self._client.update(deployment | {"status": status}, "status"))
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return False
        return True

    async def apply(self, actions: Sequence[Action]) -> list[Cause]:
        """Returns what the API server refused. One refusal stops no unrelated action."""

        def creates(action: Action, *kinds: str) -> bool:
            return isinstance(action, Create) and action.body["kind"] in kinds

        first = [action for action in actions if not creates(action, "Pod")]
        refusals = await self._all(first)
        if not any(
            refusal and creates(action, *_BEFORE_PODS)
            for action, refusal in zip(first, refusals, strict=True)
        ):
            refusals += await self._all([action for action in actions if creates(action, "Pod")])
        return list(filter(None, refusals))

    async def post(self, event: Event) -> None:
        owner, now = self._owner, datetime.now(UTC).isoformat(timespec="seconds")
        level = logging.WARNING if event.warning else logging.INFO
        logger.log(level, "%s", event.message, extra=self._context() | {"reason": event.reason})
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{owner.name}.", "namespace": owner.namespace},
            "involvedObject": owner.reference() | {"namespace": owner.namespace},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "oarlock-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            async with self._own_slots, self._all_slots:
                await self._client.create(body)
        except REQUEST_ERRORS as error:  # Status and the log have it too.
            logger.warning("Could not post an Event: %r", error, extra=self._context())

    def _context(self) -> dict[str, str]:
        return {"namespace": self._owner.namespace, "deployment": self._owner.name}

    def _check_tenure(self) -> None:
        if not self._may_act():
            raise Deposed

    async def _all(self, actions: Sequence[Action]) -> list[Cause | None]:
        """Waits for every action even if one fails, so that no write outlives its pass."""
        refusals = []
        for outcome in await asyncio.gather(*map(self._attempt, actions), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            refusals.append(outcome)
        return refusals

    async def _attempt(self, action: Action) -> Cause | None:
        kind, name = self._target(action)
        async with self._own_slots, self._all_slots:
            self._check_tenure()
            logger.debug("%s %s %s", type(action).__name__, kind, name, extra=self._context())
            try:
                await self._perform(action)
            except ApiError as error:
                if error.status in _OVERLOADED:
                    raise
                if error.status == 404 and isinstance(action, Create):
                    return Cause("CrdMissing", f"The cluster does not know the kind {kind}.")
                if error.status not in (404, 409):
                    return Cause("WriteRefused", f"The API server refused {kind} {name}: {error}")
                if kind != "Secret":  # Secrets are never read. A conflict says that it is there.
                    return await self._reread(kind, name)
        return None

    def _target(self, action: Action) -> tuple[str, str]:
        match action:
            case Create(body) | Update(body):
                return body["kind"], body["metadata"]["name"]
            case Delete(kind, name):
                return kind, name
            case EnsureSecret(group):
                return "Secret", self._owner.secret_name(group)
            case LabelPod(pod) | DeletePod(pod):
                return "Pod", pod.name

    async def _perform(self, action: Action) -> None:
        client, store, namespace = self._client, self._store, self._owner.namespace
        kind, name = self._target(action)
        path = RESOURCES[kind].path(namespace, name)
        match action:
            case Create(body):
                store.put(await client.create(body))
            case Update(body):
                store.put(await client.update(body))
            case Delete(uid=uid):
                await client.request("DELETE", path, {"preconditions": {"uid": uid}})
                store.remove((kind, namespace, name))
            case EnsureSecret(group):
                await client.create(group_secret(self._owner, group, secrets.token_urlsafe(32)))
            case LabelPod(pod, labels):
                store.put(
                    await client.request("PATCH", path, {"metadata": {"uid": pod.uid, "labels": labels}})
                )
            case DeletePod(pod, grace_s):
                if SERVING_LABEL in pod.labels:
                    await self._perform(LabelPod(pod, {SERVING_LABEL: None}))
                options = {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": grace_s}
                store.put(await client.request("DELETE", path, options))

    async def _reread(self, kind: str, name: str) -> Cause | None:
        """The cache was wrong about this object: correct it, for the next pass."""
        found = await self._client.get(kind, self._owner.namespace, name)
        if found is None:
            self._store.remove((kind, self._owner.namespace, name))
        elif owner_of(found) == self._owner.uid:
            self._store.put(found, certain=True)
        else:
            return Cause("NameTaken", f"{kind} {name} exists and does not belong to this resource.")
        return None
