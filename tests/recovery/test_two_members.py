"""A leader and a worker that meet over IPv6. The last test that uses them drains them."""

import contextlib
import json
import os
import shutil
import signal
import time

import httpx
import pytest

from support.faults import SHORT_BOUNDS, Stream, child_process, mixed_requests, paused, run_all
from support.servers import Server, free_port, group_flags, is_running, serve, wait_for

LONG = {"prompt": "A river is", "max_tokens": 300, "ignore_eos": True, "seed": 1}


class Pair:
    def __init__(self, model, faults):
        self.model, self.faults, self.master_port = model, faults, free_port(2)
        self.members = contextlib.ExitStack()
        self.worker = self.start(1)  # before its leader
        self.leader = self.start(0)

    def start(self, node_rank, *flags, port=None, model=None):
        common = ("--dtype", "bfloat16", *SHORT_BOUNDS)
        place = group_flags(2, 2, node_rank, self.master_port, "::1")
        env = self.faults.env | {"OARLOCK_GROUP_SECRET": "a secret"}
        server = Server(model or self.model, *common, *place, *flags, host="::1", env=env, port=port)
        return self.members.enter_context(server)


@pytest.fixture(scope="module")
def group(llama, faults):
    pair = Pair(llama, faults)
    with pair.members:
        pair.leader.wait_ready()
        pair.bodies = mixed_requests()[:2]
        pair.answers = run_all(pair.leader.url, pair.bodies)
        [pair.long_answer] = run_all(pair.leader.url, [LONG])
        yield pair


@pytest.fixture
def pair(group):
    group.epoch = group.leader.wait_ready()["epoch"]
    yield group
    print(group.leader.log[-5000:], group.worker.log[-5000:])


def new_failures(pair):
    status = pair.leader.wait_ready(after_epoch=pair.epoch)
    return [(f["rank"], f["node_rank"], f["reason"]) for f in status["failures"] if f["epoch"] >= pair.epoch]


def test_a_worker_serves_probes_but_no_api(pair):
    status = pair.worker.wait_ready()
    assert (status["node_rank"], status["missing"]) == (1, [])
    assert status["leader_age"] is not None
    assert pair.worker.probe("/readyz") == 200
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{pair.worker.url}/health")


def test_a_workers_exception_reaches_the_leader(pair, faults):
    faults.arm(1, "raise", after=20)
    assert run_all(pair.leader.url, pair.bodies) == pair.answers
    assert new_failures(pair) == [(1, 1, "Raised")]
    assert "ArithmeticError: an injected fault" in pair.leader.status()["last_failure"]["traceback"]
    assert "in injected_raise" in pair.leader.log


def test_a_rank_that_holds_the_gil_is_stalled_and_silences_no_heartbeat(pair, faults):
    faults.arm(1, "hold_gil", after=20)
    assert run_all(pair.leader.url, pair.bodies) == pair.answers
    assert new_failures(pair) == [(1, 1, "Stalled")]
    assert "injected_hold_gil" in pair.leader.status()["last_failure"]["traceback"]


def test_a_short_silence_restarts_nothing_and_a_long_one_heals(pair, faults):
    with faults.paced():
        stream = Stream(pair.leader.url, LONG).flowing()
        with paused(pair.worker):
            time.sleep(0.6)
        stream.flowing()
        assert pair.leader.status()["epoch"] == pair.epoch
        with paused(pair.worker):
            status = pair.leader.wait_status(lambda status: status["missing"] == [1])
            assert (status["phase"], pair.leader.probe("/readyz")) == ("Recovering", 200)
    assert stream.answer() == pair.long_answer
    assert new_failures(pair) == [(1, 1, "Unreachable")]


def test_a_frozen_fork_server_is_replaced(pair):
    forks = child_process(pair.worker, "oarlock.core.forkserver")
    forks.suspend()
    os.kill(pair.leader.rank_pid(0), signal.SIGKILL)
    assert new_failures(pair) == [(0, 0, "Exited"), (1, 1, "Exited")]
    assert not is_running(forks)


def test_a_member_with_other_settings_is_refused_by_name(pair):
    stranger = pair.start(1, "--incarnation", 9, "--dtype", "float32")
    assert stranger.process.wait(120) == 2
    assert '--dtype "float32", but the leader has "bfloat16"' in stranger.termination_log.read_text()
    assert pair.leader.status()["epoch"] == pair.epoch


def test_a_member_with_another_checkpoint_is_refused_by_name(pair, tmp_path):
    model = shutil.copytree(pair.model, tmp_path / "tuned")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    stranger = pair.start(1, "--incarnation", 9, model=model)
    assert stranger.process.wait(120) == 2
    assert "has a checkpoint that differs from the leader's" in stranger.termination_log.read_text()
    assert pair.leader.status()["epoch"] == pair.epoch


def test_a_lost_member_is_replaced_and_fenced_out(pair, faults):
    old = pair.worker
    with faults.paced():
        stream = Stream(pair.leader.url, LONG).flowing()
        with paused(old):
            pair.leader.wait_status(lambda status: status["missing"] == [1])
            pair.worker = pair.start(1, "--incarnation", 1)
            assert new_failures(pair) == [(1, 1, "Unreachable")]
            descendants = old.descendants()
    assert stream.answer() == pair.long_answer
    assert old.process.wait(120) == 1
    assert not any(map(is_running, descendants))
    assert new_failures(pair) == [(1, 1, "Unreachable")]


def test_a_worker_serves_after_sigterm_until_it_is_replaced(pair):
    old = pair.worker
    old.process.terminate()
    old.wait_status(lambda status: status["phase"] == "Draining")
    assert run_all(pair.leader.url, pair.bodies) == pair.answers
    assert pair.leader.status()["epoch"] == pair.epoch
    pair.worker = pair.start(1, "--incarnation", 2)
    assert old.process.wait(200) == 0
    assert run_all(pair.leader.url, pair.bodies) == pair.answers


def test_a_killed_leader_starts_again_on_its_ports_and_its_worker_rejoins(pair):
    pair.leader.stop()
    pair.leader = pair.start(0, "--shutdown-delay", 0.5, port=pair.leader.port)
    assert pair.leader.wait_ready()["failures"] == []
    assert run_all(pair.leader.url, [LONG]) == [pair.long_answer]


def test_sigterm_to_every_member_drains_even_through_a_failure(pair, faults):
    leader, members = pair.leader, (pair.worker, pair.leader)
    short = {"prompt": "A", "max_tokens": 1}
    with faults.paced():
        streams = [Stream(leader.url, LONG).flowing() for _ in range(3)]
        for member in members:
            member.process.terminate()
        leader.wait_status(lambda status: status["phase"] == "Draining")
        assert leader.probe("/readyz") == 503
        os.kill(leader.rank_pid(1), signal.SIGKILL)
        wait_for(lambda: Stream(leader.url, short).wait().status_code == 503, "new requests to be refused")
        descendants = [process for member in members for process in member.descendants()]
    assert [stream.answer() for stream in streams] == [pair.long_answer] * 3
    assert [member.process.wait(120) for member in members] == [0, 0]
    assert not any(map(is_running, descendants))


def test_a_pair_on_ipv4_answers_alike_and_under_recreate_group_every_member_exits(group, faults):
    flags = ("--dtype", "bfloat16", "--restart-policy", "RecreateGroup")
    with serve(group.model, *flags, ranks=2, nodes=2, env=faults.env) as leader:
        assert run_all(leader.url, group.bodies) == group.answers
        faults.arm(1, "raise", after=5)
        assert Stream(leader.url, LONG).wait().error["code"] >= 500
        status = leader.status()
        assert (status["phase"], leader.probe("/readyz")) == ("Failed", 503)
        assert (status["last_failure"]["rank"], status["last_failure"]["reason"]) == (1, "Raised")
        for member in (leader, *leader.workers):
            assert member.process.wait(60) == 1
            assert json.loads(member.termination_log.read_text()) == status["last_failure"]
