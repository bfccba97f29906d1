"""The parts around `plan`, over real sockets, against a small stand-in for the API server."""

import asyncio
import contextlib
import functools
import itertools
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from kubernetes.aio.client.configuration import Configuration
from prometheus_client import generate_latest

from oarlock_operator.kube.client import RESOURCES, Client
from oarlock_operator.kube.election import DURATION_S, TENURE_S, Election
from oarlock_operator.kube.store import Store
from oarlock_operator.manifests.objects import client_service
from oarlock_operator.plan.actions import Create, DeletePod
from oarlock_operator.plan.observed import Pod
from oarlock_operator.reconcile.controller import Controller
from oarlock_operator.reconcile.listener import Listener, new_session
from oarlock_operator.reconcile.queue import Queue
from oarlock_operator.reconcile.witnesses import NodeLeases
from oarlock_operator.reconcile.writer import Deposed, Writer
from support.world import OWNER, SETTINGS

GONE = b'{"type": "ERROR", "object": {"code": 410, "message": "too old"}}\n'


def in_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


async def until(holds):
    async with asyncio.timeout(30):
        for _ in itertools.takewhile(lambda _: not holds(), itertools.count()):
            await asyncio.sleep(0.01)


class Api:
    """Stores objects by path, with resource versions and their conflicts."""

    def __init__(self):
        self.objects, self.writes, self.refuses, self.version = {}, [], {}, 0

    def add(self, body):
        self.version += 1
        metadata = {"uid": f"uid-{self.version}", "generation": 1} | body["metadata"]
        stored = body | {"metadata": metadata | {"resourceVersion": str(self.version)}}
        self.objects[RESOURCES[body["kind"]].path(metadata.get("namespace"), metadata["name"])] = stored
        return stored

    def of_kind(self, kind):
        return [body for body in self.objects.values() if body["kind"] == kind]

    async def handle(self, request):
        path, method = request.path.removesuffix("/status"), request.method
        body = await request.json() if request.can_read_body else {}
        if method == "GET" and "limit" in request.query:
            kind = next(kind for kind, resource in RESOURCES.items() if path.endswith(resource.plural))
            items = [
                o
                for o in self.of_kind(kind)
                if "labelSelector" not in request.query or "labels" in o["metadata"]
            ]
            return web.json_response({"items": items, "metadata": {"resourceVersion": str(self.version)}})
        if method == "POST":
            body["metadata"].setdefault("name", f"generated-{self.version}")
            path += f"/{body['metadata']['name']}"
        found = self.objects.get(path)
        if method != "GET":
            self.writes.append((method, path.split("/")[-2]))
        stale = (
            method == "PUT"
            and found
            and body["metadata"]["resourceVersion"] != found["metadata"]["resourceVersion"]
        )
        error = (
            409 if stale or (method == "POST" and found) else 404 if not found and method != "POST" else None
        )
        if error := self.refuses.get((method, path.split("/")[-2]), error):
            return web.json_response({"message": "no"}, status=error)
        if method == "DELETE":
            return web.json_response(self.objects.pop(path))
        return web.json_response(found if method == "GET" else self.add(found if method == "PATCH" else body))


@contextlib.asynccontextmanager
async def serving(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with Server(app) as server:
        yield server


@contextlib.asynccontextmanager
async def api_server():
    api = Api()
    async with serving(api.handle) as server:
        client = Client(Configuration(host=f"http://127.0.0.1:{server.port}"))
        try:
            yield api, client
        finally:
            await client.close()


def service(version, name="chat"):
    body = client_service(OWNER)
    return body | {"metadata": body["metadata"] | {"name": name, "resourceVersion": str(version)}}


def new_store():
    return Store(lambda body: body["metadata"]["resourceVersion"], lambda *_: None)


def test_the_cache_never_goes_back_in_time():
    store, key = new_store(), ("Service", "team", "chat")
    store.put(service(10))
    store.put(service(9))
    store.remove(key, 8)
    assert store.owned_by(OWNER.uid) == {key: "10"}
    store.remove(key, 12)
    store.put(service(11))
    assert store.owned_by(OWNER.uid) == {}


def test_a_list_reveals_missed_deletions_and_spares_what_came_after_it():
    store = new_store()
    store.put(service(1, "deleted"))
    store.put(service(9, "newer"))
    store.replace("Service", None, [service(2, "listed")], 5)
    assert {name for _, _, name in store.owned_by(OWNER.uid)} == {"newer", "listed"}


@in_loop
async def test_the_queue_coalesces_retries_and_lets_no_key_hold_up_another():
    passes, release = [], asyncio.Event()

    async def work(key):
        passes.append(key)
        if key == "slow":
            await release.wait()
        if key == "broken" and passes.count(key) < 3:
            raise RuntimeError

    queue = Queue(work)
    queue.add("slow")
    queue.add("broken")
    await until(lambda: passes.count("broken") == 3)
    for _ in range(5):
        queue.add("slow")
    release.set()
    await until(lambda: not queue._workers)
    assert passes.count("slow") == 2


@in_loop
async def test_a_holder_stops_before_its_rival_starts():
    async with api_server() as (_, client):
        now = 100
        first, second = (Election(client, "system", "lease", name, lambda: now) for name in "ab")
        await first.campaign()
        await second.campaign()
        assert (first.held, second.held) == (True, False)

        now += TENURE_S
        await second.campaign()
        assert (first.held, second.held) == (False, False)

        now += DURATION_S - TENURE_S
        await second.campaign()
        await first.campaign()
        assert (first.held, second.held) == (False, True)

        await second.resign()
        await first.campaign()
        assert (first.held, second.held) == (True, False)


def renewal(node, time):
    return {"type": "MODIFIED", "object": {"metadata": {"name": node}, "spec": {"renewTime": str(time)}}}


@pytest.mark.parametrize(
    ("cut", "cut_s", "found"),
    [
        ("a", 60, {"a": 30}),
        ("ab", 60, {"a": 30, "b": 32}),
        ("a", 0, {}),
        ("abcd", 60, {}),
        ("abcd", 12, {}),
        ("abc", 60, {}),
    ],
)
def test_a_lease_ages_from_its_last_renewal_but_only_while_other_nodes_renew(cut, cut_s, found):
    """Four nodes renew in turn. From second 19 on, some cannot."""
    nodes = "abcd"
    leases, seen = NodeLeases(None, lambda: now), {}
    for now in range(120):
        for phase, node in zip((0, 2, 5, 8), nodes, strict=True):
            if now % 10 == phase and not (node in cut and 19 <= now < 19 + cut_s):
                leases.hear(renewal(node, -now))  # Its clock is of no account.
        seen = {node: now for node, age_s in leases.still_s(nodes).items() if age_s >= 20} | seen
    assert seen == found


@pytest.mark.parametrize(("stops", "found"), [((20, 20), set()), ((20, 60), {"a", "b"})])
def test_only_nodes_that_were_alive_with_a_silent_one_have_a_say(stops, found):
    """Two workers that stop together may only be cut off from the third node, the control plane's."""
    leases, stop_at = NodeLeases(None, lambda: now), dict(zip("abc", (*stops, 200), strict=True))
    for now in range(0, 120, 10):
        for node in "abc":
            if now < stop_at[node]:
                leases.hear(renewal(node, now))
    assert leases.still_s("abc").keys() == found


@pytest.mark.parametrize(
    ("ending", "still_s"), [(b'{"type": "MODI', {"quiet": 20}), (GONE, {})], ids=["ends", "fails"]
)
@in_loop
async def test_the_ages_of_leases_outlast_a_watch_that_ends_but_not_one_that_fails(ending, still_s):
    lines, now = asyncio.Queue(), 0

    async def stream(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while line := await lines.get():
            await response.write(line)
        return response

    def line_of(node, time):
        return json.dumps(renewal(node, time)).encode() + b"\n"

    async def renew(node, time):
        lines.put_nowait(line_of(node, time))
        await until(lambda: leases._renewals.get(node, [None])[0] == str(time))

    async with serving(stream) as server:
        client = Client(Configuration(host=f"http://127.0.0.1:{server.port}"))
        leases = NodeLeases(client, lambda: now)
        watching = asyncio.create_task(leases.run())
        await renew("quiet", 0)
        now = 10
        await renew("other", now)
        for line in (ending, None):
            lines.put_nowait(line)
        now = 20
        lines.put_nowait(line_of("quiet", 0))  # A new watch begins with every object.
        await renew("other", now)
        assert leases.still_s(["quiet", "other"]) == still_s
        watching.cancel()
        lines.put_nowait(None)
        await client.close()


@in_loop
async def test_the_listener_wakes_on_news_and_notices_silence():
    lines, wakes = asyncio.Queue(), []

    async def stream(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while line := await lines.get():
            await response.write(json.dumps(line).encode() + b"\n")
        return response

    async with new_session() as session, serving(stream) as server:
        listener = Listener(session, lambda: wakes.append(listener.contacts()["leader"]), server.port)
        for step in range(3):
            lines.put_nowait(
                {"version": 1, "phase": "Ready", "ranks": [{"step": step, "heartbeat_age": step}]}
            )
        lines.put_nowait({"version": 2, "phase": "Recovering", "unheard_of": True})
        lines.put_nowait(None)
        listener.listen_to([Pod("leader", "uid", {}, ip="127.0.0.1")])
        await until(lambda: len(wakes) >= 3)
        listener.listen_to([])
        lines.put_nowait(None)
    assert [contact.report and contact.report.phase for contact in wakes[:3]] == ["Ready", "Recovering", None]
    assert wakes[2].silent_s > 0 and wakes[2].node_answers


POD = {"kind": "Pod", "metadata": OWNER.metadata("leader", OWNER.serving_labels()), "spec": {}}


def writer(client, may_act=lambda: True):
    return Writer(client, new_store(), OWNER, may_act, asyncio.Semaphore(4))


@in_loop
async def test_a_leader_leaves_the_service_before_it_is_deleted():
    async with api_server() as (api, client):
        await writer(client).apply([DeletePod(Pod.from_json(api.add(POD)), None)])
        assert api.writes == [("PATCH", "pods"), ("DELETE", "pods")]


@in_loop
async def test_a_deposed_writer_writes_nothing():
    async with api_server() as (api, client):
        with pytest.raises(Deposed):
            await writer(client, lambda: False).apply([Create(POD)])
        assert not api.writes


@contextlib.asynccontextmanager
async def controlling(api, client, **spec):
    metadata = {"name": "chat", "namespace": "team", "uid": OWNER.uid}
    api.add({"kind": "InferenceDeployment", "metadata": metadata, "spec": {"model": {"name": "a/b"}, **spec}})
    controller = Controller(client, Election(client, "system", "lease", "me"), SETTINGS, [])
    task = asyncio.create_task(controller.run())
    try:
        yield controller
    finally:
        task.cancel()
        await asyncio.wait([task])


def stalled(api):
    conditions = api.of_kind("InferenceDeployment")[0].get("status", {}).get("conditions", [])
    return next((c["reason"] for c in conditions if (c["type"], c["status"]) == ("Stalled", "True")), None)


@in_loop
async def test_status_is_written_first_and_pods_last():
    async with api_server() as (api, client), controlling(api, client, group={"size": 2}) as controller:
        await until(lambda: len(api.of_kind("Pod")) == 2)
        metrics = generate_latest(controller.metrics.registry).decode()
    order = [plural for _, plural in api.writes if plural != "leases"]
    assert order[0] == "inferencedeployments"
    assert {"secrets", "networkpolicies", "services", "controllerrevisions"} <= set(
        order[: order.index("pods")]
    )
    assert order.count("pods") == 2
    assert 'oarlock_operator_groups{deployment="chat",namespace="team",phase="Pending"} 1.0' in metrics
    assert api.of_kind("Lease")[0]["spec"]["holderIdentity"] == ""


@in_loop
async def test_a_plan_from_a_stale_status_is_not_carried_out():
    async with api_server() as (api, client):
        api.refuses = {("PUT", "inferencedeployments"): 409}
        async with controlling(api, client):
            await until(lambda: api.writes.count(("PUT", "inferencedeployments")) == 2)
    assert {plural for _, plural in api.writes} == {"leases", "inferencedeployments"}


@in_loop
async def test_an_object_of_someone_elses_is_never_taken_over():
    async with api_server() as (api, client):
        theirs = api.add({"kind": "Service", "metadata": {"name": "chat", "namespace": "team"}, "spec": {}})
        async with controlling(api, client):
            await until(lambda: stalled(api) == "NameTaken")
    assert api.of_kind("Service") == [theirs]


@in_loop
async def test_no_pod_starts_without_its_network_policy():
    async with api_server() as (api, client):
        api.refuses = {("POST", "networkpolicies"): 403}
        async with controlling(api, client):
            await until(lambda: stalled(api) == "WriteRefused")
    assert not api.of_kind("Pod")
