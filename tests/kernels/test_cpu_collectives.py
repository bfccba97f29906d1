"""Ranks are threads here, each with its own kernels: a launch lets go of the GIL."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from oarlock.comm.collectives import CollectiveError
from oarlock.comm.direct import DirectCollectives
from oarlock.comm.peers import Peers
from oarlock.config.errors import StartError
from oarlock_kernels.cpu import NumbaKernels
from oarlock_kernels.cpu.target import SLOT_BYTES

LAYOUTS = {"shm": (3, 3), "tcp": (3, 1), "shm+tcp": (4, 2)}


def join(store, rank, size, ranks_per_node):
    kernels = NumbaKernels(torch.device("cpu"), torch.float32, torch.zeros(1, dtype=torch.int64))
    return DirectCollectives(kernels, Peers(store, rank, size, "127.0.0.1"), ranks_per_node)


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def form(size, ranks_per_node):
    store = dist.HashStore()
    return together(lambda rank: join(store, rank, size, ranks_per_node), range(size))


@pytest.fixture(scope="module", params=LAYOUTS)
def group(request):
    group = form(*LAYOUTS[request.param])
    assert {comm.transport for comm in group} == {request.param}
    return group


@pytest.mark.parametrize("count", [1, 577, SLOT_BYTES // 4, 10 * SLOT_BYTES + 3])
def test_every_rank_gets_the_sum_in_rank_order(group, count):
    parts = torch.randn(len(group), count, generator=torch.Generator().manual_seed(count))
    for total in together(lambda comm: comm.all_reduce(parts[comm.rank].clone()), group):
        assert torch.equal(total, sum(parts[1:], parts[0]))


@pytest.mark.parametrize("columns", [5, SLOT_BYTES // 4 + 1])
def test_rank_0_gathers_columns(group, columns):
    parts = torch.randn(len(group), 3, columns + 2)[:, :, :columns]
    whole = together(lambda comm: comm.gather_columns(parts[comm.rank]), group)[0]
    assert torch.equal(whole, torch.cat(list(parts), dim=1))


def test_a_recording_of_mixed_collectives_marks_each_and_stays_in_step(group):
    def run(comm):
        x, tokens, results = torch.empty(1, 8), torch.empty(3, dtype=torch.int32), []
        before = int(comm.kernels.progress)
        replay = comm.kernels.record(
            lambda: (comm.broadcast(tokens), comm.gather_columns(x), comm.all_reduce(x))
        )
        for step in range(100):
            x.fill_(step), tokens.fill_(step + comm.rank)
            replay()
            results.append((int(x[0, 7]), int(tokens[2])))
        return results, int(comm.kernels.progress) - before

    assert together(run, group) == [([(step * len(group), step) for step in range(100)], 300)] * len(group)


def test_a_long_wait_sleeps_and_shows_who_is_behind(group):
    def wait(comm):
        start = time.thread_time()
        comm.all_reduce(torch.ones(4))
        return time.thread_time() - start

    late, before = group[-1], int(group[-1].kernels.progress)
    with ThreadPoolExecutor(len(group)) as pool:
        waits = [pool.submit(wait, comm) for comm in group[:-1]]
        while any(int(comm.kernels.progress) == before for comm in group[:-1]):
            time.sleep(0.01)
        time.sleep(0.3)  # the wait itself
        assert int(late.kernels.progress) == before and not any(wait.done() for wait in waits)
        late.all_reduce(torch.ones(4))
    assert max(wait.result() for wait in waits) < 0.1


def test_mailboxes_have_no_name_to_leave_behind():
    group = form(2, 2)
    with open("/proc/self/maps") as maps:
        lines = [line for line in maps if int(line.split("-")[0], 16) == group[0]._mailboxes[1].data_ptr()]
    assert lines[0].endswith("/memfd:oarlock-mailbox (deleted)\n")


def test_a_closed_link_is_an_error_that_names_the_peer():
    first, second = form(2, 1)
    second._sockets[0].close()
    with pytest.raises(CollectiveError, match="link to rank 1 failed"):
        first.all_reduce(torch.ones(4))


def test_other_callers_neither_join_nor_delay_the_group():
    class Crowded:
        """Lets others call rank 0 before rank 1 learns its address."""

        def __init__(self):
            self.store, self.callers = dist.HashStore(), []
            self.get = self.store.get

        def set(self, key, value):
            if key == "listener/0":
                for said in (b"", b"GET /", b"0" * 64, *[b""] * 80):
                    self.callers.append(socket.create_connection(tuple(json.loads(value)[:2])))
                    self.callers[-1].sendall(said)
            self.store.set(key, value)

    store = Crowded()
    group = together(lambda rank: join(store, rank, 2, 1), range(2))
    assert together(lambda comm: float(comm.all_reduce(torch.ones(1))), group) == [2, 2]
    for caller in store.callers:
        caller.close()


def test_the_users_interface_is_used_or_refused_by_name(monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo,other")
    assert form(2, 1)[0].transport == "tcp"
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(StartError, match="absent0"):
        form(2, 1)
