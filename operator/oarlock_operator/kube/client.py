"""Requests to the API server, in plain JSON."""

import json
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration

from oarlock_operator.spec.base import API_VERSION, KIND, PLURAL, Json

_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)
_PAGE_SIZE = "250"


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str

    def path(self, namespace: str | None, name: str = "") -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


RESOURCES = {
    KIND: Resource(API_VERSION, PLURAL),
    "Pod": Resource("v1", "pods"),
    "Service": Resource("v1", "services"),
    "Secret": Resource("v1", "secrets"),
    "Event": Resource("v1", "events"),
    "Node": Resource("v1", "nodes"),
    "ControllerRevision": Resource("apps/v1", "controllerrevisions"),
    "Lease": Resource("coordination.k8s.io/v1", "leases"),
    "NetworkPolicy": Resource("networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": Resource("policy/v1", "poddisruptionbudgets"),
    "PodGroup": Resource("scheduling.volcano.sh/v1beta1", "podgroups"),
    "InferencePool": Resource("inference.networking.k8s.io/v1", "inferencepools"),
}
OWNED_KINDS = ("Pod", "Service", "ControllerRevision", "NetworkPolicy", "PodDisruptionBudget")
# Their CRDs may come and go at any time, so these are listed now and then instead of watched.
OPTIONAL_KINDS = ("PodGroup", "InferencePool")


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


# All the ways in which a request can fail.
REQUEST_ERRORS = (ApiError, aiohttp.ClientError, TimeoutError)


class Client:
    def __init__(self, credentials: Configuration) -> None:
        self.server: str = credentials.host
        self._credentials = credentials
        self._session = self.new_session()

    @classmethod
    async def connect(cls, kubeconfig: str | None, context: str | None) -> Self:
        """Uses the pod's service account, or a kubeconfig that is named. Never a default one."""
        credentials = Configuration()
        if kubeconfig:
            await config.load_kube_config(kubeconfig, context, credentials, persist_config=False)
        else:
            config.load_incluster_config(credentials)
        return cls(credentials)

    def new_session(self) -> aiohttp.ClientSession:
        credentials = self._credentials
        tls = ssl.create_default_context(cafile=credentials.ssl_ca_cert)
        if credentials.cert_file:
            tls.load_cert_chain(credentials.cert_file, credentials.key_file)

        async def authorize(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            if token := await credentials.get_api_key_with_prefix("BearerToken"):  # Follows rotation.
                request.headers["Authorization"] = token
            return await send(request)

        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls if credentials.verify_ssl else False),
            headers={"User-Agent": "oarlock-operator"},
            middlewares=[authorize],
            timeout=_TIMEOUT,
        )

    async def close(self) -> None:
        await self._session.close()

    async def request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else None
        async with self._session.request(
            method, self.server + path, json=body, params=query, headers=headers
        ) as response:
            if response.content_type != "application/json":
                raise ApiError(response.status, (await response.text()).strip())
            answer: Json = await response.json()
            if not response.ok:
                raise ApiError(response.status, answer.get("message", ""))
            return answer

    async def get(self, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return await self.request("GET", RESOURCES[kind].path(namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list(self, kind: str, namespace: str | None, **query: str) -> tuple[list[Json], int]:
        """The objects, and the resource version at which that was all of them."""
        resource, items = RESOURCES[kind], []
        while True:
            page = await self.request("GET", resource.path(namespace), None, limit=_PAGE_SIZE, **query)
            for item in page["items"]:
                item["metadata"].pop("managedFields", None)
                items.append(item | {"apiVersion": resource.api_version, "kind": kind})
            if not page["metadata"].get("continue"):
                return items, int(page["metadata"]["resourceVersion"])
            query["continue"] = page["metadata"]["continue"]

    async def watch(self, kind: str, namespace: str, quiet_s: float) -> AsyncIterator[Json]:
        """An event for each object, then one for each change. Fails if none comes for `quiet_s`."""
        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT.sock_connect, sock_read=quiet_s)
        url = self.server + RESOURCES[kind].path(namespace)
        async with self._session.get(url, params={"watch": "1"}, timeout=timeout) as response:
            if not response.ok:
                raise ApiError(response.status, (await response.text()).strip())
            # The server may close a watch in the middle of a line.
            while (line := await response.content.readline()).endswith(b"\n"):
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event

    async def create(self, body: Json) -> Json:
        path = RESOURCES[body["kind"]].path(body["metadata"]["namespace"])
        # Strict, so that a misspelt field of podTemplate is an error and not a silent no-op.
        return await self.request("POST", path, body, fieldValidation="Strict")

    async def update(self, body: Json, subresource: str = "") -> Json:
        """Fails with 409 unless the body's resourceVersion is still the latest."""
        metadata = body["metadata"]
        path = RESOURCES[body["kind"]].path(metadata["namespace"], f"{metadata['name']}/{subresource}")
        return await self.request("PUT", path, body, fieldValidation="Ignore" if subresource else "Strict")
