"""The cluster that `tools/with-cluster` hands to the cluster tests, the demo and the benchmark."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import httpx

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "oarlock"
RELEASE = "oarlock"
OPERATOR = "oarlock-operator"
CRD = "inferencedeployments.oarlock.dev"

T = TypeVar("T")
Object = dict[str, Any]


def run(*command: object, stdin: str | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode:
        raise CommandFailed(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


class CommandFailed(Exception):
    pass


def until(what: str, probe: Callable[[], T | None], timeout_s: float = 180) -> T:
    """Return the probe's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:.0f} s for {what}")
        time.sleep(0.25)
    return value


def machines(*words: str) -> str:
    """Cut, heal, stop or start a part of the throw-away cluster; see `tools/cluster help`."""
    return run(ROOT / "tools" / "cluster", *words)


def name_of(found: Object) -> str:
    return found["metadata"]["name"]


def is_ready(pod: Object) -> bool:
    conditions = pod["status"].get("conditions", [])
    return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


def image_values(part: str, image: str) -> list[str]:
    repository, tag = image.rsplit(":", 1)
    return [f"--set-string={part}.image.repository={repository}", f"--set-string={part}.image.tag={tag}"]


@dataclass(frozen=True)
class Cluster:
    """One namespace of one named context. The current context is never used."""

    context: str
    engine_image: str
    operator_image: str
    throw_away: bool
    proxy_socket: str
    api: httpx.Client  # Through `kubectl proxy`: polling with it costs far less than running kubectl.
    namespace: str = "default"

    def kubectl(self, *words: object, stdin: str | None = None) -> str:
        return run("kubectl", "--context", self.context, "--namespace", self.namespace, *words, stdin=stdin)

    def helm(self, *words: object) -> str:
        return run("helm", "--kube-context", self.context, "--namespace", self.namespace, *words)

    def get(self, *words: str) -> Any:
        """`kubectl get`: an object, or a list of them."""
        found = json.loads(self.kubectl("get", *words, "--output=json"))
        return found.get("items", found)

    def apply(self, *objects: Object) -> str:
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        return self.kubectl("apply", "--filename=-", stdin=json.dumps(listed))

    def read(self, path: str, **query: str) -> Any:
        return self.api.get(path, params=query).raise_for_status().json()

    def pods(self, selector: str) -> list[Object]:
        """The pods that match and are not being deleted."""
        pods = self.read(f"/api/v1/namespaces/{self.namespace}/pods", labelSelector=selector)["items"]
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def service(self, name: str, port: int = 8000) -> httpx.Client:
        """A client of a Service: through kube-proxy where that is in reach, else through the API server."""
        timeout = httpx.Timeout(150, connect=3)
        if self.throw_away:
            address = self.read(f"/api/v1/namespaces/{self.namespace}/services/{name}")["spec"]["clusterIP"]
            return httpx.Client(base_url=f"http://{address}:{port}", timeout=timeout, trust_env=False)
        return httpx.Client(
            base_url=f"http://localhost/api/v1/namespaces/{self.namespace}/services/{name}:{port}/proxy",
            transport=httpx.HTTPTransport(uds=self.proxy_socket),
            timeout=timeout,
        )

    @contextlib.contextmanager
    def new_namespace(self, purpose: str) -> Iterator["Cluster"]:
        """A namespace that admits only pods that meet the `restricted` Pod Security Standard."""
        name = f"oarlock-{purpose}-{uuid.uuid4().hex[:5]}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        inside = replace(self, namespace=name)
        try:
            yield inside
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false")

    def install_chart(self, *options: str, chart: Path = CHART) -> None:
        """Install or upgrade the chart in this namespace, and wait for the operator."""
        images = image_values("operator", self.operator_image) + image_values("engine", self.engine_image)
        self.helm("upgrade", "--install", RELEASE, chart, *images, *options)
        self.await_operator()

    def await_operator(self) -> None:
        self.kubectl("wait", "--for=condition=Established", f"crd/{CRD}")
        self.kubectl("rollout", "status", f"deployment/{OPERATOR}", "--timeout=180s")

    def operator_pods(self) -> list[Object]:
        return self.pods(f"app.kubernetes.io/name={OPERATOR}")

    def start_node(self, node: str) -> None:
        """Boot it and wait. Its pods' status may be from before the fault, so they are asked themselves."""

        def answers(pod: Object) -> bool:
            url = f"http://{pod['status']['podIP']}:8080/readyz"
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(url, timeout=1, trust_env=False).is_success
            return False

        machines("start", node)
        self.kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")
        until("both operators", lambda: all(is_ready(p) and answers(p) for p in self.operator_pods()), 120)

    def acting_operator(self) -> Object:
        """The pod that holds the Lease."""

        def holder() -> Object | None:
            lease = self.kubectl(
                "get", "lease", OPERATOR, "--ignore-not-found", "-o=jsonpath={.spec.holderIdentity}"
            )
            return next((pod for pod in self.operator_pods() if lease.startswith(name_of(pod))), None)

        return until("an operator to hold the Lease", holder)

    def report(self) -> str:
        """What a person would look at first after a failure."""
        parts = []
        with contextlib.suppress(CommandFailed):
            parts.append(self.kubectl("get", "pods", "--output=wide"))
            parts.append(self.kubectl("describe", CRD))
            for pod in self.kubectl("get", "pods", "--output=name").split():
                with contextlib.suppress(CommandFailed):
                    parts.append(
                        f"--- {pod}\n" + self.kubectl("logs", pod, "--tail=40", "--request-timeout=5s")
                    )
        return "\n".join(parts)


@contextlib.contextmanager
def connect() -> Iterator[Cluster]:
    if not (context := os.environ.get("OARLOCK_TEST_CONTEXT")):
        raise RuntimeError("No cluster is named. Run this through `make test-cluster` or tools/with-cluster.")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/proxy"
        command = ["kubectl", "--context", context, "proxy", f"--unix-socket={path}"]
        with (
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as proxy,
            httpx.Client(
                base_url="http://localhost", transport=httpx.HTTPTransport(uds=path), timeout=30
            ) as api,
        ):
            try:
                until(f"kubectl proxy to context {context}", Path(path).exists, 30)
                yield Cluster(
                    context=context,
                    engine_image=os.environ["OARLOCK_TEST_ENGINE_IMAGE"],
                    operator_image=os.environ["OARLOCK_TEST_OPERATOR_IMAGE"],
                    throw_away=bool(os.environ.get("OARLOCK_TEST_THROW_AWAY")),
                    proxy_socket=path,
                    api=api,
                )
            finally:
                proxy.terminate()


@contextlib.contextmanager
def installed(cluster: Cluster) -> Iterator[Cluster]:
    """Install the chart in a namespace of its own, and yield that namespace."""
    if cluster.kubectl("get", "crd", CRD, "--ignore-not-found"):
        raise RuntimeError(
            f"Context {cluster.context} has oarlock's CRD already, and this run would remove it."
        )
    with cluster.new_namespace("system") as system:
        try:
            system.install_chart()
            yield system
        finally:
            system.helm("uninstall", RELEASE, "--ignore-not-found")
            system.kubectl("delete", "crd", CRD, "--ignore-not-found")
