"""Lost pods and nodes, and things that only look like them, on one group of two pods."""

import contextlib
import signal
import time

import pytest

from support.cluster import name_of, until
from support.deployment import ONE_THREAD, Deployment, whole_group_on

pytestmark = pytest.mark.cluster

TOKENS = 384
UNREACHABLE_S = 6
NODE_LOST_S = 15


@pytest.fixture(scope="module")
def deployed(cluster):
    recovery = {"unreachableSeconds": UNREACHABLE_S, "nodeLostSeconds": NODE_LOST_S}
    return Deployment.create(cluster, "chat", group={"size": 2}, engine=ONE_THREAD, recovery=recovery)


@pytest.fixture
def chat(deployed):
    return deployed.ready()


@pytest.fixture(scope="module")
def undisturbed(deployed):
    return deployed.ready().answer(TOKENS)


@contextlib.contextmanager
def nothing_restarts(chat):
    def state():
        return chat.pod_names(), chat.status()["restarts"], chat.probe(chat.member(0))["epoch"]

    before = state()
    yield
    chat.await_reconciling()
    chat.ready()
    assert state() == before


def assert_goes_on(stream, undisturbed):
    assert stream.wait().error is None
    assert stream.text == undisturbed


def recorded_failure(chat, restarts_before):
    def recovered():
        status = chat.status()
        return status["restarts"] > restarts_before and "recoverySeconds" in status["failures"][-1] and status

    status = until("the recovery to be recorded", recovered)
    assert status["restarts"] == restarts_before + 1, status["failures"]
    return status["failures"][-1]


def test_a_killed_rank_restarts_in_place_and_is_recorded(chat, undisturbed):
    pods, restarts = chat.pod_names(), chat.status()["restarts"]

    with chat.load(pause_s=0):
        chat.signal_rank(1, signal.SIGKILL)
        failure = recorded_failure(chat, restarts)

    assert (failure["rank"], failure["reason"], failure["remedy"]) == (1, "Exited", "RestartInPlace")
    assert failure["node"] == chat.member(1)["spec"]["nodeName"]
    assert chat.pod_names() == pods


def test_an_operator_that_is_cut_off_restarts_nothing(chat, system, machines):
    operator = system.acting_operator()["status"]["podIP"]
    addresses = [pod["status"]["podIP"] for pod in chat.pods()]
    with nothing_restarts(chat), contextlib.ExitStack() as healing:
        for address in addresses:
            machines("cut", operator, address)
            healing.callback(machines, "heal", operator, address)
        time.sleep(NODE_LOST_S + UNREACHABLE_S)  # The fault must outlast every bound.
        assert chat.answer()


def test_a_short_blip_between_members_restarts_nothing(chat, machines, undisturbed):
    addresses = [pod["status"]["podIP"] for pod in chat.pods()]
    with nothing_restarts(chat):
        stream = chat.stream(TOKENS).flows()
        machines("cut", *addresses)
        time.sleep(0.3)
        machines("heal", *addresses)
        assert_goes_on(stream, undisturbed)


def test_streams_go_on_while_a_deleted_worker_is_replaced(chat, cluster):
    leader, worker = name_of(chat.member(0)), name_of(chat.member(1))

    with chat.load(tokens=32, pause_s=0):
        cluster.kubectl("delete", "pod", worker, "--timeout=200s")
        chat.ready()

    assert name_of(chat.member(0)) == leader
    assert name_of(chat.member(1)) != worker
    failure = chat.group()["lastFailure"]
    assert (failure["pod"], failure["reason"], failure["remedy"]) == (worker, "PodLost", "ReplacePod")


def test_a_stream_outlives_its_workers_node_and_the_old_pod_is_fenced_out(
    chat, cluster, machines, undisturbed
):
    leader, worker, restarts = name_of(chat.member(0)), chat.member(1), chat.status()["restarts"]
    node = worker["spec"]["nodeName"]
    assert node != chat.member(0)["spec"]["nodeName"]
    stream = chat.stream(TOKENS).flows()

    machines("cut", node)
    try:
        assert stream.open
        assert_goes_on(stream, undisturbed)
        failure = recorded_failure(chat, restarts)
        assert (failure["pod"], failure["node"], failure["remedy"]) == (name_of(worker), node, "ReplacePod")
        assert name_of(chat.member(0)) == leader
        assert chat.member(1)["spec"]["nodeName"] != node
        chat.ready()
    finally:
        machines("heal", node)

    with nothing_restarts(chat):
        cluster.kubectl("wait", "--for=delete", f"pod/{name_of(worker)}", "--timeout=120s")


def test_a_deleted_leader_ends_its_streams_and_the_group_is_recreated(chat, cluster):
    answer, old_pods, leader = chat.answer(), chat.pod_names(), name_of(chat.member(0))
    stream = chat.stream(2000).flows()

    cluster.kubectl("delete", "pod", leader, "--grace-period=1")

    assert stream.wait().error and "Timeout" not in stream.error
    until("new pods", lambda: len(chat.pod_names() - old_pods) == 2)
    assert chat.ready().answer() == answer
    failure = chat.group()["lastFailure"]
    assert (failure["pod"], failure["reason"], failure["remedy"]) == (leader, "PodLost", "RecreateGroup")


def test_groups_leave_a_dead_node_whether_a_worker_or_only_its_lease_bears_witness(
    chat, cluster, system, machines
):
    node = chat.member(0)["spec"]["nodeName"]
    lone = Deployment.create(
        cluster, "lone", **whole_group_on(node), recovery={"nodeLostSeconds": NODE_LOST_S}
    )
    answer, old_pods = chat.answer(), chat.pod_names() | lone.ready().pod_names()
    assert lone.member(0)["spec"]["nodeName"] == node

    machines("stop", node)
    try:
        until("new pods", lambda: len((chat.pod_names() | lone.pod_names()) - old_pods) == 3)
        for deployment in (chat, lone):
            assert deployment.ready().answer() == answer
            assert node not in {pod["spec"]["nodeName"] for pod in deployment.pods()}
            assert deployment.group()["lastFailure"]["node"] == node
            assert node in [avoided["name"] for avoided in deployment.status()["avoidedNodes"]]
            slices = cluster.get("endpointslices", f"--selector=kubernetes.io/service-name={deployment.name}")
            assert node not in [end["nodeName"] for each in slices for end in each["endpoints"] or []]
        assert "stopped renewing its Lease" in lone.group()["lastFailure"]["message"]
    finally:
        lone.delete()
        system.start_node(node)


# Last, because after an outage the scheduler and the kubelets back off from the API server for a while.
def test_an_outage_of_the_api_server_restarts_nothing(chat, cluster, machines):
    with nothing_restarts(chat), cluster.service("chat") as client:
        machines("stop", "api")
        try:
            time.sleep(NODE_LOST_S)  # No node renews its Lease meanwhile.
            assert client.get("/health").status_code == 200
        finally:
            machines("start", "api")
