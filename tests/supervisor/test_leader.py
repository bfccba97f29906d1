from random import Random

import msgspec

from oarlock.group.history import History
from oarlock.group.messages import DRAINED, FAILED, REFUSED, Failure
from oarlock.group.strikes import Strikes
from support.simulated_group import Group


def ready_group(nnodes=2, **config):
    group = Group(Random(0), nnodes, **config)
    group.settle()
    return group


def crash(group, number=1):
    epoch = group.leader.epoch
    group.rank(number).condition = "dead"
    group.run_until(
        lambda: group.leader.ending or (group.leader.epoch > epoch and group.leader.phase == "Ready")
    )


def readyz(group):
    return group.leader.order(group.members[0].heartbeat(False), group.leader.status()).available


def test_members_wait_for_each_other_without_limit():
    group = Group(Random(0), nnodes=3)
    group.members[2].cut_off = True
    group.run(900)
    status = group.leader.status()
    assert (status.phase, status.missing, status.message) == ("Starting", [2], "Waiting for node rank 2.")
    assert not readyz(group)
    group.members[2].cut_off = False
    group.settle()
    assert group.leader.epoch == 1


def test_readiness_outlasts_a_recovery_only_as_long_as_requests_wait():
    group = ready_group(recovery_timeout=20)
    group.members[1].cut_off = True
    assert 3 <= group.run_until(lambda: group.leader.phase == "Recovering") <= 3.5
    assert group.leader.status().last_failure.reason == "Unreachable"
    assert 19 < group.run_until(lambda: not readyz(group)) <= 20
    group.run(300)
    assert (group.leader.phase, group.leader.status().missing) == ("Recovering", [1])
    group.members[1].cut_off = False
    group.settle()
    assert readyz(group)


def test_a_collective_error_names_the_member_that_vanished():
    group = ready_group()
    group.rank(0).condition = "symptom"
    group.members[1].cut_off = True
    group.run(0.5)
    assert not group.leader.generating
    group.run_until(lambda: group.leader.epoch == 2)
    failure = group.leader.status().last_failure
    assert (failure.reason, failure.node_rank) == ("Unreachable", 1)


def test_a_collective_error_with_no_cause_names_nobody():
    group = ready_group()
    group.rank(0).condition = "symptom"
    assert group.run_until(lambda: group.leader.epoch == 2) <= 1
    assert group.leader.status().last_failure.rank is None


def test_slow_steps_stretch_the_stall_bound():
    group = ready_group()
    for seconds in (8, 20):
        group.rank(1).condition = "stuck"
        group.run(seconds)
        group.rank(1).condition = "well"
        group.run(1)
    assert group.leader.epoch == 1


def test_a_rank_that_waits_on_a_disk_for_ever_is_stalled():
    group = ready_group()
    group.rank(1).condition = "starved"
    assert group.run_until(lambda: group.leader.epoch == 2, seconds=110) > 60
    assert group.leader.status().last_failure.reason == "Stalled"


def test_a_rank_that_hangs_while_it_restarts_is_named():
    group = ready_group()
    group.load_ticks = 8
    group.rank(0).condition = "dead"
    group.run_until(lambda: (2, 1) in group.forked)
    group.rank(1).condition = "stuck"
    assert 30 < group.run_until(lambda: group.leader.epoch == 3) < 35
    failure = group.leader.status().last_failure
    assert (failure.rank, failure.reason) == (1, "Stalled")


def test_a_replacement_takes_over_once_it_can_fork():
    group = ready_group()
    old = group.members[1]
    old.leaving = True
    group.add_member(1, incarnation=1, prepare_left=40)
    group.run(9)
    assert (group.leader.epoch, group.leader.phase, old.ending) == (1, "Ready", None)
    group.run(5)
    assert (group.leader.epoch, group.leader.phase, old.ending.exit_code) == (2, "Ready", DRAINED)


def test_a_replaced_member_that_returns_disturbs_nothing():
    for incarnation in (0, 1):  # by hand, a member is started again with the same flags
        group = ready_group()
        old = group.members[1]
        old.cut_off = True
        new = group.add_member(1, incarnation=incarnation)
        group.run(10)
        new.cut_off, old.cut_off = True, False
        group.run(1)
        new.cut_off = False
        group.run(10)
        assert (group.leader.epoch, group.leader.phase, old.ending.exit_code) == (2, "Ready", FAILED)


def test_a_member_with_another_checkpoint_is_refused_by_name():
    group = Group(Random(0))
    group.members[0].prepare_left = 8
    group.members[1].fingerprint = "other"
    group.run(5)
    assert group.members[1].ending.exit_code == REFUSED
    assert "Member 1 on m1 has a checkpoint that differs" in group.leader.status().message
    assert not group.forked


def test_a_bad_replacement_does_not_displace_a_serving_member():
    group = ready_group()
    stranger = group.add_member(1, incarnation=5, fingerprint="other")
    group.run(5)
    assert (stranger.ending.exit_code, group.leader.epoch) == (REFUSED, 1)


def test_restarts_that_repeat_end_the_group():
    group = ready_group(max_restarts=2)
    for _ in range(5):
        crash(group)
        group.run(31)
    for _ in range(3):
        assert group.leader.phase == "Ready"
        crash(group)
    assert (group.leader.phase, group.leader.ending.exit_code) == ("Failed", FAILED)


def test_a_restart_that_overruns_ends_the_group():
    group = ready_group(recovery_timeout=15)
    group.load_ticks = 1000
    crash(group)
    assert "did not restart in place within 15 s" in group.leader.ending.message


def test_a_replacement_may_load_for_longer_than_a_restart():
    group = ready_group(recovery_timeout=15)
    group.load_ticks = 160
    group.add_member(1, incarnation=1)
    group.run(50)
    assert (group.leader.epoch, group.leader.phase) == (2, "Ready")


def test_requests_that_kill_ranks_never_end_the_group():
    group = ready_group(max_restarts=1)
    for poison in range(100, 120):
        group.in_step = {poison: 0, 1: 2 * poison}
        group.rank(0).step = 9
        crash(group)
        crash(group)
        assert poison in group.leader.strikes.alone
        group.in_step = {poison: 0}
        crash(group)
    assert group.leader.phase == "Ready"
    assert group.leader.strikes.condemned == list(range(100, 120))


def test_ranks_that_fail_every_step_end_the_group_however_seldom_requests_come():
    group = ready_group(max_restarts=2)
    for request in range(3):
        group.run(60)
        group.in_step = {request: 0}
        for _ in range(3):
            assert group.leader.phase == "Ready"
            group.rank(0).step = 2  # on a GPU, a second step is planned before the first fails
            crash(group)
    assert group.leader.phase == "Failed"
    assert group.leader.ending.message.startswith("3 requests in a row failed alone, and no step works.")


def test_a_decode_that_ends_well_clears_a_request():
    strikes = Strikes()
    for epoch, num_generated in enumerate([3, 3, 5, 6, 8]):
        strikes.record(epoch, {7: num_generated})
    assert (strikes.alone, strikes.condemned) == ([], [])


def test_the_token_from_each_restarts_prefill_does_not_clear_a_request():
    strikes = Strikes()
    for epoch, num_generated in enumerate([3, 4, 5]):
        strikes.record(epoch, {7: num_generated})
    assert (strikes.condemned, strikes.restarts_in_a_row) == ([7], 0)


def test_only_a_request_that_ran_alone_is_condemned():
    strikes = Strikes()
    for epoch in range(5):
        strikes.record(epoch, {7: 0, 8: 0})
    assert (strikes.alone, strikes.condemned) == ([7, 8], [])
    assert strikes.restarts_in_a_row == 4


def test_history_is_bounded_and_a_failure_fits_in_a_termination_message():
    history = History(unix_time=lambda: 5.0)
    for epoch in range(30):
        history.add(Failure(reason="Raised", message="é" * 9000, traceback="龘\n" * 9000 + "end"), epoch)
    assert [failure.epoch for failure in history.failures] == list(range(20, 30))
    assert len({failure.time for failure in history.failures}) == 10
    assert history.failures[-1].traceback.endswith("end")
    assert len(msgspec.json.encode(history.failures[-1])) < 4096
