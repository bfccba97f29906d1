import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from oarlock.messages.requests import Span
from oarlock.server.errors import ApiError, BadRequest, Unavailable
from oarlock.server.helpers import pool as pool_module
from oarlock.server.helpers.pool import Helpers
from support import helper_jobs as jobs
from support.servers import is_running, wait_for

MIB = 1 << 20


@pytest.fixture(scope="module")
def pool(run):
    pool = Helpers(jobs.setup, "hello", max_helpers=3, memory_bytes=200 * MIB, total_memory_bytes=250 * MIB)
    yield pool
    pool.close()


def call(pool, function, *arguments, deadline_s=60):
    return pool.run(function, *arguments, deadline_s=deadline_s, param="thing")


def spinner(pid_file):
    return psutil.Process(int(wait_for(lambda: pid_file.exists() and pid_file.read_text())))


def test_setup_runs_once_in_the_parent_of_every_helper(run, pool):
    greeting, setup_pid = run(call(pool, jobs.inherited))
    assert greeting == "hello"
    assert psutil.Process(run(call(pool, jobs.pid))).ppid() == setup_pid != os.getpid()


def test_large_typed_values_come_back_unchanged(run, pool):
    span = Span(start=1, length=2, digest=b"d", data=os.urandom(5 * MIB), grid=(1, 2, 3))
    assert run(call(pool, jobs.echo, span)) == span


def test_a_refusal_keeps_its_message_and_its_helper(run, pool):
    before = run(call(pool, jobs.pid))
    with pytest.raises(BadRequest, match="No good") as refused:
        run(call(pool, jobs.refuse))
    assert refused.value.param == "field"
    assert run(call(pool, jobs.pid)) == before


def test_a_fault_is_logged_without_the_clients_text(run, pool, caplog):
    with pytest.raises(ApiError) as failed:
        run(call(pool, jobs.crash, "my prompt"))
    assert failed.value.status == 500
    assert "KeyError" in caplog.text
    assert "my prompt" not in caplog.text


def test_endless_work_is_killed_at_its_deadline(run, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(pool_module, "WALL_TIME_FACTOR", 10_000)
    with pytest.raises(BadRequest, match=r"`thing` is too costly.*0\.1 s"):
        run(call(pool, jobs.spin, str(tmp_path / "pid"), deadline_s=0.1))
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))


def test_a_helper_that_uses_no_cpu_is_given_up_too(run, pool):
    with pytest.raises(BadRequest, match="too costly"):
        run(call(pool, jobs.freeze, deadline_s=0.03))


def test_slow_work_gives_way_holds_up_nobody_and_ends_when_cancelled(run, pool, tmp_path):
    async def scenario():
        slow = asyncio.create_task(call(pool, jobs.spin, str(tmp_path / "pid"), deadline_s=1000))
        process = await asyncio.to_thread(spinner, tmp_path / "pid")
        assert await call(pool, jobs.pid) != process.pid
        await asyncio.to_thread(wait_for, lambda: process.nice() > os.nice(0) or os.nice(0) == 19)
        slow.cancel()
        await asyncio.to_thread(wait_for, lambda: not is_running(process))

    run(scenario())


def test_a_helper_cannot_pass_its_memory_limit(run, pool):
    with pytest.raises(BadRequest, match="200 MiB"):
        run(call(pool, jobs.hold, 220 * MIB, 0))


def test_limits_shrink_in_a_small_container(run, monkeypatch):
    monkeypatch.setattr(pool_module, "free_memory_bytes", lambda: 1200 * MIB)

    async def helpers_used(pool):
        return set(await asyncio.gather(call(pool, jobs.pid), call(pool, jobs.pid)))

    with contextlib.closing(Helpers(jobs.setup, "", usual_bytes=100 * MIB)) as pool:
        assert len(run(helpers_used(pool))) == 1
        with pytest.raises(BadRequest, match="150 MiB"):
            run(call(pool, jobs.hold, 200 * MIB, 0))


def test_the_largest_helper_is_killed_when_together_they_take_too_much(run, pool):
    async def scenario():
        small = await pool.lease()
        await pool.call(small, jobs.hold, 100 * MIB, 0, deadline_s=60, param="thing")
        with pytest.raises(Unavailable, match="no memory free for `thing`"):
            await call(pool, jobs.hold, 180 * MIB, 200)
        assert await pool.call(small, jobs.pid, deadline_s=60, param="thing") == small.pid
        pool.release(small)

    run(scenario())


def test_calls_beyond_the_pools_size_wait_their_turn(run, pool):
    async def scenario():
        return await asyncio.gather(*(call(pool, jobs.pid) for _ in range(50)))

    assert len(set(run(scenario()))) == 3


def test_the_pool_outlives_its_fork_server(run, pool):
    server = psutil.Process(run(call(pool, jobs.inherited))[1])
    helpers = server.children()
    server.kill()
    run(asyncio.to_thread(wait_for, lambda: not any(map(is_running, [server, *helpers]))))
    assert run(call(pool, jobs.inherited))[1] != server.pid


SCRIPT = """
import asyncio, sys
from oarlock.server.helpers.pool import Helpers
from support import helper_jobs as jobs

print("top level", flush=True)
asyncio.run(Helpers(jobs.setup, "").run(jobs.spin, sys.argv[1], deadline_s=1000, param=None))
"""


def test_an_unguarded_script_runs_once_and_its_helpers_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "pid"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as script:
        try:
            helper = spinner(tmp_path / "pid")
            family = [helper, helper.parent()]
        finally:
            script.kill()
        wait_for(lambda: not any(map(is_running, family)))
        assert script.stdout.read() == b"top level\n"
