"""kopf's part: it watches, and its events feed the controller's cache.

Only event handlers are used, so kopf leaves no annotation or finalizer for GitOps to see as drift.
"""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import kopf

from oarlock_operator.kube.client import OWNED_KINDS, RESOURCES, Client
from oarlock_operator.kube.store import key_of, version_of
from oarlock_operator.manifests.names import DEPLOYMENT_LABEL
from oarlock_operator.reconcile.controller import Controller
from oarlock_operator.spec.base import KIND, Json


class _Forever:
    """Delays between a watch's retries. kopf's own run out, which would end the operator."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain([0.5, 1], itertools.repeat(2))


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Needs no access to CRDs or namespaces.
    settings.networking.error_backoffs = _Forever()
    settings.networking.connect_timeout = 5
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 250
    settings.queueing.idle_timeout = 1
    for kind in OWNED_KINDS:
        resource = RESOURCES[kind]
        settings.watching.label_selectors[resource.api_version, resource.plural] = DEPLOYMENT_LABEL
    return settings


async def run(client: Client, controller: Controller, namespaces: Sequence[str]) -> None:
    """Runs until SIGTERM or SIGINT. Raises if a watch or the controller fails."""
    registry, stop = kopf.OperatorRegistry(), asyncio.Event()
    running: list[asyncio.Task[None]] = []

    @kopf.on.login(registry=registry)
    async def log_in(**_: Any) -> kopf.AiohttpSession:
        return kopf.AiohttpSession(server=client.server, aiohttp_session=client.new_session())

    @kopf.on.startup(registry=registry)
    async def start(**_: Any) -> None:
        running.append(asyncio.create_task(controller.run()))
        running[0].add_done_callback(lambda _: stop.set())

    @kopf.on.cleanup(registry=registry)
    async def finish(**_: Any) -> None:
        running[0].cancel()
        await asyncio.wait(running)

    async def observe(event: kopf.RawEvent, **_: Any) -> None:
        body = cast(Json, event["object"])
        if event["type"] == "DELETED":
            controller.store.remove(key_of(body), version_of(body))
        else:
            controller.store.put(body)
        if event["type"] is None:  # kopf has listed again, which tells it of no deletions.
            controller.resync_soon()

    for kind in (KIND, "Node", *OWNED_KINDS):
        resource = RESOURCES[kind]
        kopf.on.event(resource.api_version, resource.plural, id=kind, registry=registry)(observe)

    await kopf.operator(
        registry=registry,
        settings=_settings(),
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )
    if running and not running[0].cancelled():
        running[0].result()
