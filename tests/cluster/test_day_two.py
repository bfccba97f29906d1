"""Scaling, a rollout and a node drain, each under streaming load. Each test takes up where the last ended."""

import pytest

from support.cluster import CRD, name_of, until
from support.deployment import ONE_THREAD, Deployment

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def chat(cluster):
    return Deployment.create(cluster, "chat", group={"size": 1}, engine=ONE_THREAD).ready()


def phases(chat):
    return sorted(group["phase"] for group in chat.status()["groups"])


def await_only_ready_groups(chat, count):
    until(f"{count} ready groups and no other", lambda: phases(chat) == ["Ready"] * count)


def test_scaling_up_and_down_fails_no_request(chat):
    with chat.load():
        chat.cluster.kubectl("scale", CRD, "chat", "--replicas=2")
        await_only_ready_groups(chat, 2)
        namespace = chat.cluster.namespace
        scale = chat.cluster.read(
            f"/apis/oarlock.dev/v1alpha1/namespaces/{namespace}/inferencedeployments/chat/scale"
        )
        assert len(chat.cluster.pods(scale["status"]["selector"])) == scale["status"]["replicas"] == 2

        chat.cluster.kubectl("scale", CRD, "chat", "--replicas=1")
        await_only_ready_groups(chat, 1)
    assert chat.status()["restarts"] == 0


def test_a_bad_revision_stalls_while_the_old_one_serves_and_reverting_rolls_back(chat):
    pods = chat.pod_names()
    with chat.load():
        chat.patch(engine={"args": ["--no-such-flag"]})
        until("the rollout to stall", lambda: chat.condition("Stalled")["status"] == "True")
        assert "--no-such-flag" in chat.condition("Stalled")["message"]
        chat.patch(engine=ONE_THREAD)
        chat.ready()
    until("the bad revision's pod to go", lambda: chat.pod_names() == pods)


def test_a_rollout_fails_no_request_and_lets_a_long_answer_finish(chat):
    old, restarts = chat.pod_names(), chat.status()["restarts"]
    long = chat.stream(1500).flows()

    def draining():
        """Until then, keeps an answer under way that has most of its tokens to come."""
        nonlocal long
        if "Draining" in phases(chat):
            return True
        if len(long.arrivals) > 300 or not long.open:
            assert long.close().error is None
            long = chat.stream(1500).flows()
        return False

    with chat.load():
        chat.patch(group={"size": 2})
        until("the old group to drain", draining)
        assert long.open
        assert long.wait().error is None
        await_only_ready_groups(chat, 1)
    assert len(chat.pod_names()) == 2 and not chat.pod_names() & old
    assert chat.status()["restarts"] == restarts


def test_a_node_drain_moves_the_whole_group_and_fails_no_request(chat, machines):
    old, restarts = chat.pod_names(), chat.status()["restarts"]
    node = chat.member(1)["spec"]["nodeName"]
    try:
        with chat.load():
            chat.cluster.kubectl(
                "drain", node, f"--pod-selector={chat.selector}", "--delete-emptydir-data", "--timeout=180s"
            )
            await_only_ready_groups(chat, 1)
    finally:
        chat.cluster.kubectl("uncordon", node)
    assert not {name_of(pod) for pod in chat.pods() if pod["spec"]["nodeName"] == node or name_of(pod) in old}
    assert chat.status()["restarts"] == restarts


def test_scaling_to_zero_leaves_no_pod(chat):
    chat.cluster.kubectl("scale", CRD, "chat", "--replicas=0")
    await_only_ready_groups(chat, 0)
    assert not chat.pods()
    assert chat.condition("Ready")["reason"] == "ScaledToZero"
