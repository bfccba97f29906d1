"""A kubelet and engines in one process, for running the operator against a real API server at scale.

Pods on the node `simulated` become ready at once, with addresses that are routed to this machine,
where one server answers as the probe port of them all.
"""

import asyncio
import contextlib
import ipaddress
import json
import subprocess
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from oarlock_operator.kube.client import RESOURCES, ApiError, Client
from oarlock_operator.kube.store import version_of
from oarlock_operator.spec.base import Json

NODE = "simulated"
_NETWORK = ipaddress.ip_network("10.250.0.0/16")


async def watch(client: Client, kind: str, namespace: str) -> AsyncIterator[tuple[str, Json]]:
    """Resumes where it was, since the API server hangs up on a watcher that falls behind."""
    url, version = client.server + RESOURCES[kind].path(namespace), 0
    async with client.new_session() as session:
        while True:
            query = {"watch": 1, "resourceVersion": version}
            async with session.get(url, params=query, timeout=None, read_bufsize=2**21) as response:
                if response.status == 429:  # A new CRD's cache is still being filled.
                    await asyncio.sleep(1)
                    continue
                async for line in response.content:
                    event = json.loads(line)
                    if event.get("type") not in ("ADDED", "MODIFIED", "DELETED"):
                        raise RuntimeError(f"The watch of {kind} failed: {event}")
                    version = max(version, version_of(event["object"]))
                    yield event["type"], event["object"]


@dataclass
class Engine:
    name: str
    labels: dict[str, str]
    failed_at: float | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def fail(self) -> None:
        """Reports what a leader does when it gives up on its group."""
        self.failed_at = time.time()
        self.changed.set()

    def status(self) -> Json:
        failure = {
            "time": self.failed_at,
            "rank": 1,
            "node_rank": 1,
            "reason": "Exited",
            "message": "Killed.",
        }
        rank = {"pid": 71, "host": self.name, "step": 940, "heartbeat_age": 0.1}
        return {
            "version": 1,
            "epoch": 1,
            "phase": "Failed" if self.failed_at else "Ready",
            "ranks": [rank | {"rank": number, "node_rank": number} for number in range(2)],
            "failures": [failure] if self.failed_at else [],
        }


class SimulatedNode:
    def __init__(self, client: Client, namespace: str, on_start: Callable[[Engine], None]) -> None:
        self.engines: dict[str, Engine] = {}  # By address.
        self._client, self._namespace, self._on_start = client, namespace, on_start
        self._addresses = _NETWORK.hosts()
        self._slots = asyncio.Semaphore(8)

    async def run(self) -> None:
        await asyncio.to_thread(
            subprocess.check_call, ["ip", "route", "replace", "local", str(_NETWORK), "dev", "lo"]
        )
        app = web.Application()
        app.router.add_get("/status", self._stream)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "0.0.0.0", 8001, backlog=1024).start()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_node_ready())
                async for change, pod in watch(self._client, "Pod", self._namespace):
                    if change == "ADDED":
                        tasks.create_task(self._start(pod))
                    elif change == "MODIFIED" and pod["metadata"].get("deletionGracePeriodSeconds"):
                        tasks.create_task(self._stop(pod))
        finally:
            await runner.cleanup()

    async def _keep_node_ready(self) -> None:
        nodes = RESOURCES["Node"]
        with contextlib.suppress(ApiError):
            await self._client.request("POST", nodes.path(None), {"metadata": {"name": NODE}})
        while True:
            now = datetime.now(UTC).isoformat(timespec="seconds")
            status = {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now}]}
            await self._client.request("PATCH", nodes.path(None, f"{NODE}/status"), {"status": status})
            await asyncio.sleep(10)

    async def _start(self, pod: Json) -> None:
        name, address = pod["metadata"]["name"], str(next(self._addresses))
        engine = self.engines[address] = Engine(name, pod["metadata"]["labels"])
        self._on_start(engine)
        running = {"running": {"startedAt": datetime.now(UTC).isoformat(timespec="seconds")}}
        status = {
            "phase": "Running",
            "podIP": address,
            "conditions": [{"type": kind, "status": "True"} for kind in ("ContainersReady", "Ready")],
            "containerStatuses": [{"name": "engine", "ready": True, "state": running}],
        }
        await self._write("PATCH", f"{name}/status", {"status": status})

    async def _stop(self, pod: Json) -> None:
        self.engines.pop(pod["status"].get("podIP"), None)
        await self._write("DELETE", pod["metadata"]["name"], {"gracePeriodSeconds": 0})

    async def _write(self, method: str, name: str, body: Json) -> None:
        async with self._slots:
            try:
                await self._client.request(method, RESOURCES["Pod"].path(self._namespace, name), body)
            except ApiError as error:
                if error.status != 404:
                    raise

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        assert request.transport
        address = request.transport.get_extra_info("sockname")[0]
        response = web.StreamResponse()
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while engine := self.engines.get(address):
                engine.changed.clear()
                await response.write(json.dumps(engine.status()).encode() + b"\n")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(engine.changed.wait(), 1)
        return response
