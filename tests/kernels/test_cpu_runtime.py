import gc
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from oarlock_kernels.cpu import NumbaKernels, library, preload
from oarlock_kernels.cpu.target import host_target
from support.op_cases import Pair, make_batch, make_heads

CPU = torch.device("cpu")


def new_kernels(threads):
    return NumbaKernels(CPU, torch.bfloat16, torch.zeros(1, dtype=torch.int64), threads)


def new_step(kernels, tokens, layers=6):
    pair = Pair(kernels)
    heads, batch = make_heads(pair), make_batch([(0, 0, tokens)], CPU)
    x, cache = pair.activations(tokens, 192), kernels.new_cache(32, 16, heads)
    qkv = kernels.pack(pair.weight(326, 192))

    def step():
        hidden = x
        for _ in range(layers):
            hidden = kernels.rms_norm(hidden, torch.ones(192), 1e-5)  # only the recording keeps this weight
            hidden = kernels.attention(kernels.linear(hidden, qkv)[:, 6:], cache, heads, batch)
            kernels.mark()
        return hidden

    return x, step


def test_recording_runs_nothing_and_a_replay_reads_new_inputs():
    kernels = new_kernels(2)
    steps = [new_step(kernels, tokens) for tokens in (3, 4, 40)]
    replays = [kernels.record(step) for _, step in steps]
    assert kernels.progress == 0
    for _ in range(2):
        for (x, step), replay in zip(steps, replays, strict=True):
            x.normal_()
            assert torch.equal(replay(), step())
    assert kernels.progress == 2 * 3 * 2 * 6


def test_foreign_work_keeps_its_place_in_a_recording():
    kernels, seen = new_kernels(1), []

    def step():
        for _ in range(2):
            kernels.mark()
            kernels.call(lambda: seen.append(int(kernels.progress)))

    replay = kernels.record(step)
    assert not seen
    replay()
    assert seen == [1, 2]


def test_recordings_take_no_more_memory_for_more_layers_or_more_of_them():
    kernels = new_kernels(1)

    def buffers_after(layers):
        replays.append(kernels.record(new_step(kernels, 8, layers)[1]))
        return sum(map(len, kernels.launcher._buffers.values()))

    replays = []
    assert buffers_after(3) == buffers_after(30) == buffers_after(30)


def test_far_more_threads_than_cores_give_the_same_bits():
    expected = new_step(new_kernels(1), 40)[1]()
    kernels = new_kernels(4 * min(os.cpu_count(), 8))
    replay = kernels.record(new_step(kernels, 40)[1])
    assert all(torch.equal(replay(), expected) for _ in range(100))


def test_workers_sleep_when_idle_and_end_with_their_kernels():
    before = set(threading.enumerate())
    kernels = new_kernels(3)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    new_step(kernels, 40)[1]()
    while any(psutil.Process(worker.native_id).status() != psutil.STATUS_SLEEPING for worker in workers):
        time.sleep(0.01)
    del kernels
    gc.collect()
    for worker in workers:
        worker.join()


def test_a_warm_start_imports_no_compiler_and_starts_no_thread():
    preload()
    script = """
import os, subprocess, sys
subprocess.run = None
from oarlock_kernels.cpu import preload
preload()
assert not {"numba", "torch"} & set(sys.modules) and len(os.listdir("/proc/self/task")) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_code_is_built_elsewhere_when_the_package_cannot_be_written(tmp_path, monkeypatch, home_is_writable):
    built = library._find(host_target())
    (tmp_path / "file").touch()
    monkeypatch.setattr(library, "SHIPPED", tmp_path / "file" / "compiled")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path if home_is_writable else tmp_path / "file"))
    monkeypatch.setattr(library, "_compile", lambda _: built)
    assert library._find(host_target()) == built
    assert len(list(tmp_path.glob("oarlock/*.o"))) == home_is_writable


def test_a_target_that_this_processor_lacks_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("OARLOCK_CPU_TARGET", "vax")
    with pytest.raises(ValueError, match="OARLOCK_CPU_TARGET is 'vax', but this processor runs only"):
        preload()
