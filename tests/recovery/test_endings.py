"""Starts that fail, and groups that give up."""

import json
import socket

import httpx

from support.faults import Stream
from support.servers import Server, free_port, group_flags, is_running, serve, wait_for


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


def test_recreate_group_fails_its_streams_and_every_member_exits(llama, faults):
    with serve(llama, "--restart-policy", "RecreateGroup", ranks=2, nodes=2, env=faults.env) as leader:
        faults.arm(1, "raise", after=5)
        stream = Stream(leader.url, {"prompt": "A river is", "max_tokens": 50, "ignore_eos": True}).wait()
        assert stream.error["code"] >= 500
        status = leader.status()
        assert (status["phase"], leader.probe("/readyz")) == ("Failed", 503)
        assert (status["last_failure"]["rank"], status["last_failure"]["reason"]) == (1, "Raised")
        for member in (leader, *leader.workers):
            assert member.process.wait(60) == 1
            assert json.loads(member.termination_log.read_text()) == status["last_failure"]
