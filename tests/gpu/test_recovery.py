"""Real servers on a GPU, whose ranks and devices fail."""

import pytest

from support.faults import Faults, Stream, child_process, mixed_requests, run_all
from support.servers import Server, free_port, group_flags, serve

pytestmark = pytest.mark.gpu

FLAGS = ("--device", "cuda", "--dtype", "float32", "--max-num-seqs", 8, "--gpu-memory-utilization", 0.05)
BOUNDS = ("--stalled-timeout", 5, "--max-restarts", 100)
REQUEST = {"prompt": "A river is", "max_tokens": 40, "ignore_eos": True, "seed": 1}
REASONS = {"kill": "Exited", "device_assert": "Raised", "hang_device": "Stalled"}


def assert_heals(server, faults, rank, action):
    undisturbed = Stream(server.url, REQUEST).answer()
    epoch = server.wait_ready()["epoch"]
    faults.arm(rank, action, after=10)
    assert Stream(server.url, REQUEST).answer() == undisturbed
    status = server.wait_ready(after_epoch=epoch)
    failure = status["last_failure"]
    assert (status["epoch"], failure["rank"], failure["reason"]) == (epoch + 1, rank, REASONS[action]), (
        failure
    )
    return failure


def test_a_lone_rank_heals_and_nothing_compiles_after_the_first_start(checkpoint, tmp_path):
    faults, cache = Faults(tmp_path), tmp_path / "triton"
    with serve(
        checkpoint("llama"), *FLAGS, *BOUNDS, env=faults.env | {"TRITON_CACHE_DIR": str(cache)}
    ) as server:
        compiled = set(cache.glob("*/*.cubin"))
        assert compiled
        assert child_process(server, "oarlock.core.forkserver").num_threads() == 1
        run_all(server.url, mixed_requests())
        for length in (1, 16, 17, 32, 33, 500):
            Stream(server.url, REQUEST | {"prompt": [length % 300] * length, "max_tokens": 2}).answer()
        assert_heals(server, faults, 0, "kill")
        assert "device-side assert" in assert_heals(server, faults, 0, "device_assert")["message"]
        assert_heals(server, faults, 0, "hang_device")
        assert set(cache.glob("*/*.cubin")) == compiled


@pytest.mark.parametrize("action", REASONS)
def test_of_two_ranks_on_a_card_the_failed_one_is_named(checkpoint, tmp_path, action):
    faults = Faults(tmp_path)
    env = faults.env | {"CUDA_VISIBLE_DEVICES": "0"}
    with serve(checkpoint("llama"), *FLAGS, *BOUNDS, ranks=2, env=env) as server:
        assert_heals(server, faults, 1, action)


@pytest.mark.parametrize("action", REASONS)
def test_an_nccl_group_reports_its_transport_and_heals(checkpoint, tmp_path, action):
    """NCCL refuses two ranks on one card, unless it is told that they are on different hosts."""
    folder, faults, port = checkpoint("llama"), Faults(tmp_path), free_port(2)

    def member(index):
        env = faults.env | {"NCCL_HOSTID": f"host-{index}", "NCCL_NET": "Socket"}
        return Server(folder, *FLAGS, *BOUNDS, *group_flags(2, 2, index, port), env=env)

    with member(0) as leader, serve(folder, *FLAGS) as lone:
        leader.workers.append(member(1))
        assert leader.wait_ready()["transport"] == "nccl (NET/Socket)"
        assert "uses TCP sockets" in leader.log
        assert Stream(leader.url, REQUEST).answer() == Stream(lone.url, REQUEST).answer()
        assert_heals(leader, faults, 1, action)
