"""The main job, as the README gives it. The tests run in order, on one deployment."""

import signal

import pytest

from support.cluster import ROOT, name_of, until
from support.deployment import MODEL, Deployment

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def chat(cluster):
    created = cluster.kubectl("apply", "--filename", ROOT / "examples")
    assert created.splitlines() == ["inferencedeployment.oarlock.dev/chat created"]
    cluster.kubectl("wait", "--for=condition=Ready", "idep/chat", "--timeout=280s")
    return Deployment(cluster, "chat").ready()


@pytest.fixture(scope="module")
def recreating(chat):
    chat.patch(recovery={"restartPolicy": "RecreateGroup"})
    chat.ready()
    until("the old group to drain", lambda: len(chat.status()["groups"]) == 1 and len(chat.pods()) == 2)
    return chat


def test_two_pods_on_two_nodes_answer_through_the_service(cluster, chat):
    question = {"role": "user", "content": "What is the capital of France?"}
    with cluster.service("chat") as client:
        body = {"model": MODEL, "messages": [question], "temperature": 0, "max_tokens": 16}
        reply = client.post("/v1/chat/completions", json=body)

    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    assert len({pod["spec"]["nodeName"] for pod in chat.pods()}) == 2
    slices = cluster.get("endpointslices", "--selector=kubernetes.io/service-name=chat")
    assert [end["targetRef"]["name"] for each in slices for end in each["endpoints"]] == [
        name_of(chat.member(0))
    ]


@pytest.mark.parametrize(
    ("rank", "number", "reason"), [(1, signal.SIGKILL, "Exited"), (0, signal.SIGSTOP, "Frozen")]
)
def test_a_failed_rank_is_named_and_a_whole_new_group_answers(cluster, recreating, rank, number, reason):
    chat = recreating
    answer, old_pods, victim = chat.answer(), chat.pod_names(), chat.member(rank)
    pod, node = name_of(victim), victim["spec"]["nodeName"]
    restarts = chat.status()["restarts"]

    chat.signal_rank(rank, number)
    until("new pods", lambda: len(chat.pod_names() - old_pods) == 2)

    assert chat.ready().answer() == answer
    assert not chat.pod_names() & old_pods
    assert chat.status()["restarts"] == restarts + 1
    failure = chat.group()["lastFailure"]
    assert (failure["rank"], failure["pod"], failure["node"], failure["reason"]) == (rank, pod, node, reason)
    assert [
        e for e in chat.events() if e.startswith(reason) and pod in e and node in e and f"ank {rank}" in e
    ]
    assert reason in cluster.kubectl("get", "idep", "chat")


def test_deletion_leaves_nothing(cluster, chat):
    kinds = cluster.kubectl("api-resources", "--namespaced", "--verbs=list", "--output=name").split()
    everything = ",".join(kind for kind in kinds if not kind.startswith("events"))
    assert {name.split("/")[0] for name in chat.owned()} >= {"Pod", "Service", "Secret", "NetworkPolicy"}

    cluster.kubectl("delete", "--filename", ROOT / "examples")

    until("its objects to go", lambda: not chat.owned())
    until("the rest to go", lambda: "chat" not in cluster.kubectl("get", everything, "--output=name"))
