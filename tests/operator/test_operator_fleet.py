"""Rollouts, scaling, node drains and placement."""

from collections import Counter
from dataclasses import replace

import pytest

from oarlock_operator.plan.observed import Cause
from support.world import SETTINGS, World


def images(world):
    return Counter(pod.container["image"] for pod in world.serving())


def leaders(world):
    return [pod for pod in world.pods.values() if pod.member == 0]


def extremes(world, within_s=300):
    """The fewest serving and the most existing groups, until it has settled."""
    seen = []
    world.until(lambda: seen.append((len(world.serving()), len(leaders(world)))) or world.settled(), within_s)
    return min(serving for serving, _ in seen), max(existing for _, existing in seen)


@pytest.mark.parametrize(
    ("rollout", "fewest", "most"),
    [({}, 4, 5), ({"maxSurge": "30%"}, 4, 6), ({"maxSurge": 2, "maxUnavailable": "49%"}, 3, 6)],
)
def test_a_rollout_keeps_to_its_budgets(rollout, fewest, most):
    world = World(replicas=4, group={"size": 2}, rollout=rollout).settle()
    world.answers_take_s = 10
    assert extremes(world.edit(engine={"image": "new"})) == (fewest, most)
    assert images(world) == {"new": 4}
    assert world.status["restarts"] == 0
    assert [kind for kind, _ in world.run(2).objects].count("ControllerRevision") == 1


def test_a_rollout_without_surge_fits_a_full_cluster():
    world = World(nodes=3, slots=1, replicas=3, rollout={"maxSurge": 0, "maxUnavailable": "10%"}).settle()
    assert extremes(world.edit(engine={"image": "new"}))[0] == 2
    assert images(world) == {"new": 3}


def test_a_draining_group_keeps_its_workers_until_its_answers_end():
    world = World(group={"size": 2}, rollout={"drainSeconds": 100}).settle()
    world.answers_take_s = 80
    leader, worker = world.member(0, 0), world.member(0, 1)
    world.edit(replicas=0).run(70)
    assert not world.serving()
    assert leader.grace_s > 100 and leader.flags["shutdown-timeout"] == "100"
    assert not worker.kill_at
    world.settle().run(2)
    assert not world.pods
    assert {name for _, name in world.objects} == {"chat", world.status["updateRevision"]}
    assert world.condition("Ready").reason == "ScaledToZero"


def test_a_partition_holds_groups_on_the_previous_revision():
    world = World(replicas=3).settle()
    world.edit(engine={"image": "new"}, rollout={"partition": 2}).settle()
    assert images(world) == {"engine:1": 2, "new": 1}

    world.end(next(pod for pod in world.serving() if pod.container["image"] == "engine:1"))
    assert images(world.settle()) == {"engine:1": 2, "new": 1}
    assert images(world.edit(replicas=4).settle()) == {"engine:1": 2, "new": 2}
    assert images(world.edit(rollout={}).settle()) == {"new": 4}


@pytest.mark.parametrize(
    ("bad", "reason"),
    [({"engine": {"image": "missing"}}, "ImageMissing"), ({"model": {"name": "bad"}}, "StartRefused")],
)
def test_a_bad_revision_stalls_while_the_old_one_serves_and_reverting_rolls_back(bad, reason):
    world = World(replicas=2).settle()
    good, before = world.written | {"engine": {}}, world.serving()
    world.edit(**bad).run(200, step_s=2)
    assert (world.condition("Stalled").status, world.condition("Stalled").reason) == ("True", reason)
    assert world.serving() == before

    world.end(before[0])
    assert images(world.run(10)) == {"engine:1": 2}, "an old group restarts at its own revision"
    survivors = world.serving()
    assert world.edit(**good).settle().serving() == survivors


def test_a_first_revision_that_never_ran_makes_way_even_without_room():
    world = World(nodes=1, slots=1, engine={"image": "missing"}).run(10)
    assert images(world.edit(engine={"image": "new"}).settle()) == {"new": 1}


def test_no_room_to_surge_is_told():
    world = World(nodes=1, slots=1).settle()
    world.edit(engine={"image": "new"}).run(500, step_s=10)
    reconciling = world.condition("Reconciling")
    assert (reconciling.status, reconciling.reason) == ("True", "NoRoomToSurge")
    assert "Insufficient nvidia.com/gpu" in reconciling.message and "maxUnavailable" in reconciling.message
    assert images(world) == {"engine:1": 1}
    assert images(world.edit(rollout={"maxUnavailable": 1}).settle()) == {"new": 1}


def test_unhealthy_groups_go_first_in_a_scale_down():
    world = World(replicas=3).settle()
    world.load_s = 1000
    world.end(world.member(0, 0))
    world.run(3).edit(replicas=2).settle()
    assert [group.index for group in world.groups] == [1, 2]


def test_unhealthy_groups_go_first_in_a_rollout():
    world = World(replicas=3, rollout={"maxSurge": 0, "maxUnavailable": 1}).settle()
    world.load_s = 20
    world.end(world.member(1, 0))
    world.run(3).edit(engine={"image": "new"}).run(5)
    assert images(world) == {"engine:1": 2}
    assert extremes(world)[0] == 2


def test_a_new_operator_rolls_nothing_and_restarts_groups_on_their_old_image():
    world = World().settle().run(2)
    world.settings, writes = replace(SETTINGS, engine_image="engine:2"), world.writes
    assert world.run(5).writes == writes
    world.end(world.member(0, 0))
    assert images(world.edit(replicas=2).settle()) == {"engine:1": 2}


def test_correcting_the_operators_image_frees_a_deployment_that_never_ran():
    world = World(replicas=2)
    world.settings = replace(SETTINGS, engine_image="missing")
    assert world.run(10).condition("Stalled").reason == "ImageMissing"
    world.settings = SETTINGS
    assert images(world.settle(within_s=10)) == {"engine:1": 2}


def test_a_draining_leader_on_a_dead_node_does_not_hold_its_workers():
    world = World(group={"size": 2}).settle()
    world.answers_take_s = 500
    leader, worker = world.member(0, 0), world.member(0, 1)
    world.edit(replicas=0).run(2).cut(leader.node)
    world.until(lambda: worker.name not in world.pods and not world.groups, within_s=60)


def test_a_budget_that_was_edited_to_max_unavailable_comes_back():
    world = World().settle()
    budget = world.objects["PodDisruptionBudget", "chat"]
    world.objects["PodDisruptionBudget", "chat"] = budget | {"spec": {"maxUnavailable": 1}}
    assert world.run(1).objects["PodDisruptionBudget", "chat"] == budget


def test_peers_are_written_as_the_api_server_stores_them():
    exists = {"key": "team", "operator": "Exists"}
    peer = {
        "podSelector": {"matchLabels": {}},
        "namespaceSelector": {"matchExpressions": [exists | {"values": []}]},
    }
    policy = World(network={"apiFrom": [peer]}).run(1).objects["NetworkPolicy", "chat"]
    assert policy["spec"]["ingress"][1]["from"] == [
        {"podSelector": {}, "namespaceSelector": {"matchExpressions": [exists]}}
    ]


def test_fields_that_reach_no_pod_replace_no_group():
    world = World().settle()
    before = world.serving()
    world.edit(
        rollout={"maxSurge": 3, "drainSeconds": 600},
        recovery={"avoidNodeSeconds": 5},
        network={"apiFrom": []},
        engine={"dtype": "auto", "args": []},
    )
    assert world.settle().serving() == before


@pytest.mark.parametrize("template", [{}, {"spec": {"tolerations": [{"operator": "Exists"}]}}])
def test_a_cordon_moves_the_whole_group_without_a_gap(template):
    world = World(replicas=2, group={"size": 2}, podTemplate=template).settle()
    world.machines["node1"].cordoned = True
    assert extremes(world)[0] == 2
    assert "node1" not in {pod.node for pod in world.run(3).pods.values()}
    assert world.status["restarts"] == 0


def test_a_move_during_a_stalled_rollout_keeps_the_groups_own_revision():
    world = World().settle()
    node = world.member(0, 0).node
    world.edit(engine={"image": "missing"}).run(5)
    world.machines[node].cordoned = True
    (leader,) = world.run(20).serving()
    assert leader.node != node and leader.container["image"] == "engine:1"


def test_uncordoning_calls_off_a_move():
    world = World(nodes=1).settle()
    before = world.serving()
    world.machines["node1"].cordoned = True
    assert world.run(5).condition("Ready").reason == "NoRoomToMove"
    world.machines["node1"].cordoned = False
    assert world.settle().serving() == before


def test_without_room_groups_drain_one_at_a_time_after_the_bound():
    world = World(nodes=1, replicas=2, rollout={"nodeDrainSeconds": 60}).settle()
    world.answers_take_s = 10
    world.machines["node1"].cordoned = True
    assert world.until(lambda: len(world.serving()) == 1) > 60
    assert "unavailable until there is room" in next(g.message for g in world.groups if g.phase == "Draining")
    assert world.until(lambda: not world.serving()) > 60 + 10
    assert not any(pod.node for pod in world.run(15).pods.values())
    assert world.condition("Degraded").status == "True"


def test_a_replacement_that_is_loading_is_waited_for_beyond_the_bound():
    world = World(rollout={"nodeDrainSeconds": 10}).settle()
    world.load_s = 100
    world.machines[world.member(0, 0).node].cordoned = True
    assert extremes(world)[0] == 1


def test_half_placed_groups_let_go_so_that_one_can_run():
    world = World(nodes=2, slots=1, replicas=2, group={"size": 2, "placementSeconds": 30})
    world.tick()
    world.member(0, 0).node, world.member(1, 0).node = "node1", "node2"
    assert world.until(world.serving, within_s=200) > 30
    assert "HalfPlaced" in [event.reason for event in world.events]
    assert world.status["restarts"] == 0


def test_at_rest_nothing_is_written():
    world = World(
        replicas=2, group={"size": 2, "gang": {}}, network={"inferencePool": {"endpointPickerName": "picker"}}
    )
    writes = world.settle().run(2).writes
    assert world.run(2000, step_s=100).writes == writes


def test_deleted_and_edited_objects_come_back():
    world = World(group={"size": 2}).settle().run(2)
    before, leader = dict(world.objects), world.member(0, 0)
    world.objects.clear()
    assert world.run(1).objects == before

    service = before["Service", "chat"]
    world.objects["Service", "chat"] = service | {
        "metadata": service["metadata"] | {"annotations": {"theirs": "kept"}},
        "spec": service["spec"]
        | {"selector": {"app": "other"}, "publishNotReadyAddresses": True, "clusterIP": "10.0.0.1"},
    }
    leader.labels = {k: v for k, v in leader.labels.items() if k != "oarlock.dev/serving"}
    repaired = world.run(1).objects["Service", "chat"]
    assert repaired["spec"] == service["spec"] | {"clusterIP": "10.0.0.1"}
    assert repaired["metadata"]["annotations"] == {"theirs": "kept"}
    assert world.serving() == [leader]


def test_a_group_whose_old_revision_was_deleted_restarts_at_the_new_one():
    world = World(rollout={"partition": 1}).settle()
    world.edit(engine={"image": "new"}).settle()
    del world.objects["ControllerRevision", world.groups[0].revision]
    world.end(world.member(0, 0))
    assert images(world.settle()) == {"new": 1}


@pytest.mark.parametrize(
    ("harm", "reason", "words"),
    [
        ("waiting", "SecretMissing", 'secret "hub" not found'),
        ("waiting", "ContainerError", "container has runAsNonRoot and image will run as root"),
        ("warning", "SecretMissing", 'MountVolume.SetUp failed for volume "tls" : secret "tls" not found'),
    ],
)
def test_a_pod_that_cannot_start_is_explained(harm, reason, words):
    world = World().run(2)
    pod = world.member(0, 0)
    if harm == "waiting":
        pod.waiting = Cause("CreateContainerConfigError", words)
    else:
        world.warnings[pod.name] = words
    stalled = world.run(10).condition("Stalled")
    assert (stalled.status, stalled.reason) == ("True", reason)
    assert words in stalled.message
    assert [event.reason for event in world.events] == [reason]


def test_a_refused_write_stalls_with_the_api_servers_words():
    world = World().settle()
    world.refusals = [Cause("NameTaken", "Service chat exists and does not belong to this resource.")]
    assert "another name" in world.run(1).condition("Stalled").message
    world.refusals = []
    world.settle(within_s=1)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ({"containers": []}, "only metadata and spec"),
        ({"spec": {"containers": {"name": "engine"}}}, "podTemplate.spec.containers must be a list"),
        ({"spec": {"containers": [{"name": "main"}]}}, "the engine's container is named engine"),
        ({"spec": {"volumes": [{"emptyDir": {}}]}}, "needs a name"),
        ({"spec": {"affinity": "none"}}, "not shaped like a pod"),
    ],
)
def test_an_unusable_spec_stalls_while_groups_go_on_healing(template, words):
    world = World().settle()
    world.edit(podTemplate=template).end(world.member(0, 0))
    stalled = world.run(10).condition("Stalled")
    assert stalled.reason == "InvalidSpec" and words in stalled.message
    assert len(world.serving()) == 1


def test_conditions_follow_kstatus():
    def holding(world):
        return {condition.type for condition in world.last.status.conditions if condition.status == "True"}

    world = World().run(1)
    assert holding(world) == {"Reconciling"}
    assert holding(world.settle()) == {"Ready"}
    world.end(world.member(0, 0))
    assert holding(world.run(1)) == {"Reconciling", "Degraded"}
    assert holding(world.settle().edit(engine={"image": "missing"}).run(5)) == {"Stalled"}
    assert {condition.observed_generation for condition in world.last.status.conditions} == {2}
    assert world.status["observedGeneration"] == 2
