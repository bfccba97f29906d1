"""Starts that fail, and groups that give up."""

import contextlib
import ctypes
import json
import os
import signal
import socket

import httpx

from support.faults import Faults, Stream, child_process
from support.servers import Server, free_port, group_flags, is_running, serve, wait_for

IMPATIENT = {"INJECTED_IMPATIENCE": "1"}
PTRACE_SEIZE = 0x4206


def refusal(server):
    with server:
        assert server.process.wait(200) == 2
        sentence = server.termination_log.read_text()
        assert server.log.splitlines()[-1].endswith(sentence)
        assert "Traceback" not in server.log
        return sentence


def test_a_bad_flag_ends_the_start(llama):
    assert refusal(Server(llama, "--block-size", 7)) == "--block-size takes one of 16, 32, 64, 128, not '7'."


def test_a_missing_model_ends_the_start(tmp_path):
    assert refusal(Server(tmp_path / "absent")) == f"The folder {tmp_path}/absent does not exist."


def test_a_port_in_use_ends_the_start(llama):
    port = free_port(2)
    with socket.create_server(("127.0.0.1", port)):
        assert f"port {port} (--port): Address already in use" in refusal(Server(llama, port=port))


def test_a_ranks_refusal_ends_the_start(llama):
    assert "limit of 2048" in refusal(Server(llama, "--max-model-len", "4k"))


def test_a_member_without_the_secret_stays_missing_and_nothing_outlives_a_kill_during_the_start(llama):
    master_port = free_port(2)

    def start(node_rank, secret):
        return Server(llama, *group_flags(2, 2, node_rank, master_port), env={"OARLOCK_GROUP_SECRET": secret})

    with start(0, "one") as leader, start(1, "another") as worker:
        worker.wait_status(lambda status: status["message"].startswith("Waiting for the leader"))
        leader.wait_status(lambda status: status["missing"] == [1])
        assert httpx.get(f"{leader.url}/health", timeout=120).status_code == 503  # once its imports are done
        status = leader.status()
        assert (status["message"], leader.probe("/readyz")) == ("Waiting for node rank 1.", 503)
        descendants = leader.descendants()
        assert len(descendants) >= 2
        leader.process.kill()
        wait_for(lambda: not any(map(is_running, descendants)), "every child to end", timeout_s=30)
        assert worker.status()["leader_age"] is None
        worker.process.terminate()
        assert worker.process.wait(60) == 0


def test_ranks_that_pass_the_warm_up_but_fail_every_step_end_the_group(llama, tmp_path):
    faults = Faults(tmp_path)
    with serve(llama, "--max-restarts", 1, env=faults.env) as server:
        faults.arm(0, "raise", always=True)
        streams = [Stream(server.url, {"prompt": "A river is"}) for _ in range(4)]
        assert sorted(stream.wait().error["code"] for stream in streams) == [500, 500, 503, 503]
        assert server.process.wait(60) == 1
        assert "2 requests in a row failed alone" in server.log
        assert json.loads(server.termination_log.read_text())["reason"] == "Raised"


def test_restarts_that_repeat_end_the_group(llama):
    with serve(llama, "--max-restarts", 2) as server:
        for epoch in range(3):
            server.wait_ready(after_epoch=epoch)
            os.kill(server.rank_pid(0), signal.SIGKILL)
        assert server.process.wait(60) == 1
        assert "2 in-place restarts in a row did not help. Rank 0 " in server.log
        failure = json.loads(server.termination_log.read_text())
        assert (failure["epoch"], failure["rank"], failure["reason"]) == (3, 0, "Exited")


def test_a_stream_that_outlasts_the_drain_gets_an_error(llama, faults):
    with serve(llama, "--shutdown-timeout", 0.5, env=faults.env) as server, faults.paced():
        stream = Stream(server.url, {"prompt": "A", "max_tokens": 2000, "ignore_eos": True}).flowing()
        descendants = server.descendants()
        server.process.terminate()
        assert stream.wait().error["code"] == 503
        assert server.process.wait(60) == 0
        assert not any(map(is_running, descendants))


def test_a_drain_ends_in_time_though_the_api_process_hangs(llama, faults):
    flags = ("--shutdown-timeout", 0.5, "--stalled-timeout", 600)
    with serve(llama, *flags, env=faults.env | IMPATIENT) as server, faults.paced():
        stream = Stream(server.url, {"prompt": "A", "max_tokens": 2000, "ignore_eos": True}).flowing()
        descendants = server.descendants()
        child_process(server, "oarlock.server").send_signal(signal.SIGUSR2)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert server.termination_log.read_text() == "The drain ran out of time."
        assert stream.wait().error
        wait_for(lambda: not any(map(is_running, descendants)), "every child to end")


@contextlib.contextmanager
def traced(pid):
    """Its parent hears of its death only after its tracer has, as if it were stuck in a driver."""
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None) == 0
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_a_rank_that_outlives_sigkill_ends_its_member_and_gets_no_successor(llama, faults):
    with serve(llama, ranks=2, env=faults.env | IMPATIENT) as server, traced(server.rank_pid(1)):
        os.kill(server.rank_pid(0), signal.SIGKILL)
        server.wait_status(lambda status: status["epoch"] == 2)
        stream = Stream(server.url, {"prompt": "A"})
        assert server.process.wait(60) == 1
        assert stream.wait().error
        assert "Rank 1 outlived SIGKILL" in server.log
        assert "Recovered" not in server.log
