"""Lets one replica act at a time, by holding a Lease."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from oarlock_operator.kube.client import REQUEST_ERRORS, RESOURCES, Client
from oarlock_operator.spec.base import Json

logger = logging.getLogger(__name__)

# Short, because a lost node may take the acting operator along with a group.
DURATION_S = 10
# The holder stops this long after its last renewal began, well before a rival may start.
TENURE_S = 7
_RETRY_S = 1


class Election:
    def __init__(
        self,
        client: Client,
        namespace: str,
        name: str,
        identity: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._client = client
        self._namespace, self._name, self._identity = namespace, name, identity
        self._clock = clock
        self._held_until = 0.0
        self._seen: tuple[Json, float] = ({}, 0)

    @property
    def held(self) -> bool:
        """Read from the clock, so a process that wakes from a pause knows at once that it is deposed."""
        return self._clock() < self._held_until

    @property
    def renewed_s(self) -> float:
        """Time since the API server was last known to be in reach."""
        return self._clock() - (self._held_until - TENURE_S)

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(TENURE_S / 2):
                    await self.campaign()
            except REQUEST_ERRORS as error:
                logger.warning("Could not take or renew Lease %s: %r", self._name, error)
            await asyncio.sleep(_RETRY_S)

    async def campaign(self) -> None:
        began = self._clock()
        lease = await self._client.get("Lease", self._namespace, self._name)
        spec = lease.get("spec", {}) if lease else {}
        # A rival's renewals are timed on this clock, since its own may be set differently.
        if spec != self._seen[0]:
            self._seen = (spec, self._clock())
        holder = spec.get("holderIdentity")
        if holder and holder != self._identity:
            self._held_until = 0
            if began - self._seen[1] < spec.get("leaseDurationSeconds", DURATION_S):
                return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = spec | {"holderIdentity": self._identity, "leaseDurationSeconds": DURATION_S, "renewTime": now}
        if holder != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if lease:
            await self._client.update(lease | {"spec": spec})
        else:
            metadata = {"name": self._name, "namespace": self._namespace}
            api_version = RESOURCES["Lease"].api_version
            await self._client.create(
                {"apiVersion": api_version, "kind": "Lease", "metadata": metadata, "spec": spec}
            )
        self._held_until = began + TENURE_S

    async def resign(self) -> None:
        """Spares the standby its wait. If this fails, the Lease runs out by itself."""
        self._held_until = 0
        with contextlib.suppress(*REQUEST_ERRORS):
            async with asyncio.timeout(TENURE_S / 2):
                lease = await self._client.get("Lease", self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._client.update(lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
