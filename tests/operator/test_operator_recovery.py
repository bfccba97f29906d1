from dataclasses import replace

import pytest

from oarlock_operator.plan.history import MAX_FAILURES
from support.world import World


def pair(**spec):
    return World(group={"size": 2}, **spec).settle()


def pod_names(world, group=0):
    return [member.pod for member in world.groups[group].members]


def failure(world):
    return world.groups[0].last_failure


def test_a_restart_in_place_is_recorded_once_and_touches_no_pod():
    world = pair()
    before, worker = pod_names(world), world.member(0, 1)
    world.fail_rank(worker, "Frozen")
    world.run(10)

    assert pod_names(world) == before
    assert (world.groups[0].restarts, world.status["restarts"]) == (1, 1)
    last = failure(world)
    assert (last.rank, last.pod, last.node, last.reason) == (1, worker.name, worker.node, "Frozen")
    assert (last.remedy, last.recovery_seconds, last.device) == ("RestartInPlace", 1.25, "cpu")
    assert world.last.status.failures[0].traceback == "Traceback: line 7"
    (event,) = (event for event in world.events if event.reason == "Frozen")
    assert f"rank 1, pod {worker.name}, node {worker.node}" in event.message


def test_failures_during_an_operator_outage_are_recorded_afterwards():
    world = pair()
    world.operator_runs = False
    for reason in ("Raised", "Stalled"):
        world.fail_rank(world.member(0, 1), reason)
        world.run(3)
    world.operator_runs = True
    world.run(3)
    assert [(past.reason, past.recovery_seconds) for past in world.last.status.failures] == [
        ("Raised", 1.25),
        ("Stalled", 1.25),
    ]


def test_the_history_is_bounded():
    world = pair()
    for _ in range(MAX_FAILURES + 5):
        world.fail_rank(world.member(0, 1))
        world.run(2)
    assert (len(world.status["failures"]), world.status["restarts"]) == (MAX_FAILURES, MAX_FAILURES + 5)


@pytest.mark.parametrize("blind", [False, True], ids=["from the stream", "from the termination log"])
def test_recreate_group_replaces_every_pod_and_names_the_rank(blind):
    world = pair(recovery={"restartPolicy": "RecreateGroup"})
    world.operator_blind, before = blind, pod_names(world)
    world.fail_rank(world.member(0, 1), "Frozen")
    world.run(5).settle()

    assert not set(before) & set(world.pods)
    assert (failure(world).reason, failure(world).rank, failure(world).pod) == ("Frozen", 1, before[1])
    assert (failure(world).remedy, world.groups[0].restarts) == ("RecreateGroup", 1)
    assert failure(world).recovery_seconds > 0


@pytest.mark.parametrize("grace_s", [0, None], ids=["by force", "gracefully"])
def test_a_deleted_worker_alone_is_replaced_and_counted_once(grace_s):
    world = pair()
    leader, worker = world.member(0, 0), world.member(0, 1)
    world.delete(worker, grace_s)
    world.tick()
    successor = world.member(0, 1)
    assert successor.incarnation > worker.incarnation
    assert grace_s == 0 or worker.grace_s > 600, "it serves until its successor joins"

    world.run(8)
    assert world.settled()
    assert set(world.pods) == {leader.name, successor.name}
    assert (failure(world).reason, failure(world).remedy, world.status["restarts"]) == (
        "PodLost",
        "ReplacePod",
        1,
    )


def test_a_terminating_worker_gives_way_if_it_holds_the_only_room():
    world = World(nodes=2, slots=1, group={"size": 2}).settle()
    world.delete(world.member(0, 1))
    assert world.until(lambda: world.settled() and len(world.pods) == 2) < 15


def test_a_deleted_leader_finishes_its_answers_while_a_new_group_starts():
    world = pair()
    world.answers_take_s = 30
    leader, worker = world.member(0, 0), world.member(0, 1)
    world.delete(leader)
    world.run(20)
    assert world.settled() and leader not in world.serving()
    assert not worker.kill_at and not worker.ended
    world.run(15)
    assert set(world.pods) == set(pod_names(world))


@pytest.mark.parametrize(("member", "remedy"), [(0, "RecreateGroup"), (1, "ReplacePod")])
def test_a_lost_node_is_left_within_seconds_when_a_peer_bears_witness(member, remedy):
    world = pair()
    lost = world.member(0, member)
    world.cut(lost.node)
    assert world.until(lambda: lost.name not in pod_names(world)) <= 7
    world.settle()

    assert (failure(world).reason, failure(world).node, failure(world).remedy) == (
        "NodeLost",
        lost.node,
        remedy,
    )
    assert world.status["restarts"] == 1
    assert lost not in world.serving()
    assert world.member(0, member).avoids == {lost.node}

    members = pod_names(world)
    world.heal(lost.node)
    world.run(10)
    assert list(world.pods) == members


def test_a_lone_pod_is_lost_only_when_its_nodes_lease_stands_still():
    world = World().settle()
    world.cut(world.member(0, 0).node)
    assert 20 <= world.until(lambda: world.status["restarts"]) <= 23
    assert failure(world).reason == "NodeLost"


def test_a_takeover_adds_nothing_to_the_wait_for_a_nodes_lease():
    world = World().settle()
    world.cut(world.member(0, 0).node)
    world.operator_runs = False
    world.run(12).operator_runs = True
    assert 12 + world.until(lambda: world.status["restarts"]) == 20


def test_a_kubelet_that_is_down_turns_no_blip_or_takeover_into_a_loss():
    world = World().settle()
    observe, node = world.observe, world.member(0, 0).node
    world.observe = lambda: replace(observe(), lease_still_s={node: 30})
    world.cut(node)
    world.run(2).heal(node)
    world.operator_runs = False
    world.run(1).operator_runs = True
    assert world.run(10).status["restarts"] == 0


def test_a_lone_hung_supervisor_is_lost_once_its_kubelet_agrees():
    world = World().settle()
    world.member(0, 0).hung_at = world.now
    assert world.until(lambda: world.status["restarts"]) >= 20
    assert (failure(world).reason, world.status["avoidedNodes"]) == ("PodLost", [])


def test_a_pod_placed_on_a_dead_node_is_not_waited_for():
    world = World()
    world.cut("node1")
    world.settle(within_s=30)
    assert world.member(0, 0).node != "node1"


@pytest.mark.parametrize("size", [1, 2])
def test_an_operator_cut_off_from_a_healthy_group_writes_nothing(size):
    world = World(group={"size": size}).settle().run(2)
    world.operator_blind, writes = True, world.writes
    world.run(1000, step_s=10)
    assert world.writes == writes


@pytest.mark.parametrize("member", [0, 1])
def test_a_short_blip_restarts_nothing(member):
    world = pair()
    node = world.member(0, member).node
    world.cut(node)
    world.run(2)
    world.heal(node)
    assert world.run(30).status["restarts"] == 0


@pytest.mark.parametrize("other", [0, 1])
def test_an_operator_that_is_cut_off_together_with_a_member_does_not_side_with_it(other):
    world = pair()
    before, observe, cut_at = pod_names(world), world.observe, world.now
    world.cut(world.member(0, other).node)  # So it seems from the wrong side of the partition.
    world.observe = lambda: replace(observe(), api_heard_s=world.now - cut_at, lease_still_s={})
    assert pod_names(world.run(30)) == before


def test_a_slow_weight_load_is_waited_for():
    world = World(group={"size": 2})
    world.load_s = 3000
    world.settle(within_s=3200, step_s=50)
    assert world.status["restarts"] == 0


@pytest.mark.parametrize(("warning", "kept"), [("", True), ("MountVolume.SetUp failed", False)])
def test_a_replacements_slow_image_and_weights_are_waited_for_but_not_a_setup_that_fails(warning, kept):
    world = pair()
    leader, world.load_s = world.member(0, 0), 1000
    world.delete(world.member(0, 1), 0)
    world.tick()
    world.warnings[world.member(0, 1).name] = warning  # Holds it up, as a long image pull does.
    world.run(1000, step_s=50).warnings.clear()
    world.settle(within_s=1200, step_s=50)
    assert (leader.name in pod_names(world)) == kept


def test_the_rendezvous_clock_starts_when_all_pods_run():
    world = World(group={"size": 2})
    world.tick()
    worker = world.member(0, 1)
    world.warnings[worker.name] = ""  # Holds it up, as a long image pull does.
    assert world.run(1000, step_s=50).status["restarts"] == 0

    world.warnings.clear()
    worker.secret = None  # It runs, but never joins.
    assert world.until(lambda: world.status["restarts"], within_s=400, step_s=10) > 300
    assert (failure(world).reason, failure(world).pod) == ("RendezvousTimeout", worker.name)


def test_a_recovery_that_overruns_recreates_the_group():
    world = World(nodes=2, slots=1, group={"size": 2}, recovery={"recoverySeconds": 20}).settle()
    leader = world.member(0, 0)
    world.cut(world.member(0, 1).node)
    world.until(lambda: leader.name not in pod_names(world))
    assert [(each["reason"], each["remedy"]) for each in world.status["failures"]] == [
        ("NodeLost", "ReplacePod"),
        ("RecoveryTimeout", "RecreateGroup"),
    ]


def test_backoff_doubles_up_to_its_limit_and_is_forgotten_once_stable():
    world = World(recovery={"maxBackoffSeconds": 10}).settle()

    def wait_after_crash():
        world.end(world.member(0, 0))
        waited_s = world.until(lambda: world.groups[0].members) - 1
        world.settle()
        return waited_s

    assert [wait_after_crash() for _ in range(6)] == [0, 2, 4, 8, 10, 10]
    world.run(310, step_s=10)
    assert wait_after_crash() == 0


def test_a_node_whose_ranks_keep_failing_is_avoided_for_the_stated_time():
    world = pair(recovery={"avoidNodeSeconds": 100})
    suspect = world.member(0, 1)
    for _ in range(3):
        assert not world.status["avoidedNodes"]
        world.fail_rank(suspect)
        world.run(2)
    world.end(world.member(0, 0))
    world.settle()
    assert [pod.avoids for pod in world.serving()] == [{suspect.node}]
    assert suspect.node not in {member.node for member in world.groups[0].members}
    assert not world.run(100, step_s=10).status["avoidedNodes"]


def test_an_avoided_node_is_used_when_no_other_has_room():
    world = World(nodes=1).settle()
    for _ in range(3):
        world.fail_rank(world.member(0, 0))
        world.run(2)
    world.end(world.member(0, 0))
    assert 30 <= world.until(world.settled) < 40
    assert "AvoidanceLifted" in [event.reason for event in world.events]


def test_a_permanent_error_stalls_with_its_cause_and_does_not_loop_hot():
    world = World(model={"name": "bad"}, group={"size": 2}).run(10)
    assert all(pod.ended for pod in world.pods.values()) and world.pods, "its log is kept"
    for _ in range(300):
        stalled = world.run(2, step_s=2).condition("Stalled")
        assert (stalled.status, stalled.reason) == ("True", "StartRefused")
    assert "No model is named bad. Correct model" in stalled.message
    assert world.status["restarts"] == 4

    world.edit(model={"name": "good"}).settle(within_s=10)


def test_a_crash_loop_counts_as_stalled():
    world = World()
    for _ in range(4):
        world.until(lambda: any(pod.running_since and not pod.ended for pod in world.pods.values()))
        assert world.condition("Stalled").status == "False"
        world.end(world.member(0, 0), 139, message="starting\nSegmentation fault")
    world.tick()
    assert "exit code 139). Segmentation fault" in world.condition("Stalled").message


def test_memory_that_runs_out_at_the_start_is_permanent_but_later_is_healed():
    world = pair()
    world.end(world.member(0, 1), reason="OOMKilled")
    world.tick()
    assert (failure(world).reason, failure(world).remedy) == ("OutOfMemory", "ReplacePod")

    world.tick()
    world.end(world.member(0, 1), reason="OOMKilled")
    world.tick()
    assert "Raise engine.resources.limits.memory" in world.condition("Stalled").message
