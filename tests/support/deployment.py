"""An InferenceDeployment on a real cluster, and its clients."""

import json
import signal
import threading
import time
from dataclasses import dataclass
from typing import Any

import httpx

from support.cluster import CRD, Cluster, Object, name_of, until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWNED_KINDS = "pods,services,secrets,networkpolicies,poddisruptionbudgets,controllerrevisions"
# Nodes of the throw-away cluster share its cores, and each would otherwise take them all for its own.
ONE_THREAD = {"maxModelLen": 2048, "args": ["--num-threads=1"]}
PROMPT = "Here is a long story about a river. Once upon a time,"


def manifest(name: str, **spec: Any) -> Object:
    return {
        "apiVersion": "oarlock.dev/v1alpha1",
        "kind": "InferenceDeployment",
        "metadata": {"name": name},
        "spec": {"model": {"name": MODEL}, "engine": {"maxModelLen": 2048}, **spec},
    }


def whole_group_on(node: str) -> Object:
    """The part of a spec that puts two ranks in one pod, on this node unless it is avoided."""
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}
    return {
        "group": {"ranksPerPod": 2},
        "engine": ONE_THREAD,
        "podTemplate": {"spec": {"affinity": {"nodeAffinity": preferred}}},
    }


class Stream:
    """One greedy completion, read in the background."""

    def __init__(self, client: httpx.Client, tokens: int) -> None:
        self.text = ""
        self.arrivals: list[float] = []
        self.error: str | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run, args=(client, tokens), daemon=True)
        self._thread.start()

    def _run(self, client: httpx.Client, tokens: int) -> None:
        try:
            with client:
                self.error = self._read(client, tokens)
        except httpx.HTTPError as error:
            self.error = repr(error)

    def _read(self, client: httpx.Client, tokens: int) -> str | None:
        body = {"model": MODEL, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
        with client.stream(
            "POST", "/v1/completions", json=body | {"ignore_eos": True, "stream": True}
        ) as reply:
            if reply.status_code != 200:
                return f"{reply.status_code} {reply.read().decode()}"
            for line in reply.iter_lines():
                if line == "data: [DONE]" or self._closing:
                    return None
                if line.startswith("data: "):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        return json.dumps(chunk["error"])
                    self.text += "".join(choice["text"] for choice in chunk["choices"])
                    self.arrivals.append(time.monotonic())
        return "the stream ended without [DONE]"

    @property
    def open(self) -> bool:
        return self._thread.is_alive()

    def flows(self, chunks: int = 3) -> "Stream":
        """Wait for this many further chunks."""
        wanted = len(self.arrivals) + chunks
        until("the stream's next tokens", lambda: len(self.arrivals) >= wanted or not self.open)
        assert len(self.arrivals) >= wanted, f"the stream is over: {self.error or 'it was complete'}"
        return self

    def wait(self) -> "Stream":
        self._thread.join(300)
        assert not self.open, "the stream hangs"
        return self

    def close(self) -> "Stream":
        self._closing = True
        return self.wait()


class Load:
    """Streams, one after another, for as long as the `with` block runs. None may fail."""

    def __init__(self, deployment: "Deployment", tokens: int, pause_s: float) -> None:
        self.streams: list[Stream] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(deployment, tokens, pause_s), daemon=True)

    def _run(self, deployment: "Deployment", tokens: int, pause_s: float) -> None:
        while not self._stop.is_set():
            self.streams.append(deployment.stream(tokens))
            self.streams[-1].wait()
            self._stop.wait(pause_s)

    def __enter__(self) -> "Load":
        self._thread.start()
        until("the first stream", lambda: len(self.streams) > 1)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        if failure is None:
            self._thread.join()
            assert [stream.error for stream in self.streams if stream.wait().error] == []
            assert len({stream.text for stream in self.streams}) == 1, "greedy answers differ"


@dataclass
class Deployment:
    cluster: Cluster
    name: str

    @classmethod
    def create(cls, cluster: Cluster, name: str, **spec: Any) -> "Deployment":
        cluster.apply(manifest(name, **spec))
        return cls(cluster, name)

    @property
    def selector(self) -> str:
        return f"oarlock.dev/deployment={self.name}"

    def get(self) -> Any:
        namespace = self.cluster.namespace
        return self.cluster.read(
            f"/apis/oarlock.dev/v1alpha1/namespaces/{namespace}/inferencedeployments/{self.name}"
        )

    def status(self) -> Any:
        return self.get().get("status", {})

    def group(self) -> Any:
        """The status of the first group."""
        return next(iter(self.status().get("groups", [])), {})

    def condition(self, kind: str) -> Any:
        return next((c for c in self.status().get("conditions", []) if c["type"] == kind), {})

    def patch(self, **spec: Any) -> None:
        self.cluster.kubectl("patch", CRD, self.name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def describe(self) -> str:
        return self.cluster.kubectl("describe", CRD, self.name)

    def events(self) -> list[str]:
        found = self.cluster.get("events", f"--field-selector=involvedObject.name={self.name}")
        return [f"{event['reason']}: {event['message']}" for event in found]

    def pods(self) -> list[Object]:
        return self.cluster.pods(self.selector)

    def pod_names(self) -> set[str]:
        return {name_of(pod) for pod in self.pods()}

    def member(self, index: int) -> Object:
        """That pod of the only group; 0 leads."""
        (pod,) = self.cluster.pods(f"{self.selector},oarlock.dev/member={index}")
        return pod

    def owned(self) -> dict[str, Object]:
        """All that the operator made for it, by kind/name."""
        found = self.cluster.get(OWNED_KINDS, f"--selector={self.selector}")
        return {f"{each['kind']}/{name_of(each)}": each for each in found}

    def await_reconciling(self) -> None:
        """Prove that an operator is at work on it: take away its disruption budget, and see it return."""
        self.cluster.kubectl("delete", "poddisruptionbudgets", f"--selector={self.selector}", "--wait=false")
        until(
            "the operator to act",
            lambda: self.cluster.get("poddisruptionbudgets", f"--selector={self.selector}"),
        )

    def probe(self, pod: Object) -> Any:
        """The pod's own `/status`."""
        name = name_of(pod)
        if not self.cluster.throw_away:  # A NetworkPolicy may keep the API server from the probe port.
            fetch = "import httpx; print(httpx.get('http://localhost:8001/status', trust_env=False).text)"
            return json.loads(self.cluster.kubectl("exec", name, "--", "python", "-c", fetch))
        return self.cluster.read(f"/api/v1/namespaces/{self.cluster.namespace}/pods/{name}:8001/proxy/status")

    def signal_rank(self, rank: int, number: signal.Signals) -> None:
        (found,) = (r for r in self.probe(self.member(0))["ranks"] if r["rank"] == rank)
        pod = name_of(self.member(found["node_rank"]))
        kill = f"kill -{number.name.removeprefix('SIG')} {found['pid']}"
        self.cluster.kubectl("exec", pod, "--", "sh", "-c", kill)

    def ready(self, timeout_s: float = 300) -> "Deployment":
        """Wait until the latest spec is rolled out and, unless it is scaled to zero, the Service answers."""

        def settled() -> bool:
            found = self.get()
            status = found.get("status", {})
            holds = {c["type"] for c in status.get("conditions", []) if c["status"] == "True"}
            return (
                status.get("observedGeneration") == found["metadata"]["generation"]
                and "Ready" in holds
                and "Reconciling" not in holds
                and (found["spec"].get("replicas") == 0 or self.healthy())
            )

        until(f"{self.name} to be ready", settled, timeout_s)
        return self

    def healthy(self) -> bool:
        with self.cluster.service(self.name) as client:
            try:
                return client.get("/health", timeout=1).status_code == 200
            except httpx.TransportError:
                return False

    def stream(self, tokens: int = 1500) -> Stream:
        return Stream(self.cluster.service(self.name), tokens)

    def answer(self, tokens: int = 16) -> str:
        stream = self.stream(tokens).wait()
        assert stream.error is None, stream.error
        return stream.text

    def load(self, tokens: int = 16, pause_s: float = 0.5) -> Load:
        return Load(self, tokens, pause_s)

    def delete(self) -> None:
        self.cluster.kubectl("delete", CRD, self.name, "--ignore-not-found")
