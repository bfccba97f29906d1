"""Three ranks of a vision model, in bfloat16. The tests share it, and the last one kills it."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import httpx
import psutil
import pytest
import torch
from PIL import Image

from support.checkpoints import HIDDEN_SIZE, tiny_checkpoint
from support.faults import REASONS, SHORT_BOUNDS, Stream, child_process, mixed_requests, paused, run_all
from support.injected.sitecustomize import DECODE_POISON, POISON, SCHEDULER_POISON
from support.servers import Server, is_running, wait_for

LONG = {"prompt": "A river is", "max_tokens": 1500, "ignore_eos": True, "temperature": 0}
SERVICE_LINKS = {
    "OARLOCK_PORT": "tcp://127.0.0.1:8123",
    "OARLOCK_SERVICE_HOST": "127.0.0.1",
    "OARLOCK_SERVICE_PORT": "8123",
}


@pytest.fixture(scope="module")
def started(tmp_path_factory, faults):
    """With every status from its start on, in which rank 2 loads slowly and rank 1 dies in the warm-up."""
    faults.arm(2, "crawl", at="load", seconds=2.5)
    faults.arm(1, "kill", at="warm_up")
    flags = ("-tp", 3, "--dtype", "bfloat16", "--max-restarts", 100, "--log-format", "json", *SHORT_BOUNDS)
    model = tiny_checkpoint("qwen2_vl", tmp_path_factory.getbasetemp())
    with Server(model, *flags, "--enable-prompt-embeds", env=faults.env | SERVICE_LINKS) as server:
        seen = []

        def is_ready(status):
            seen.append((server.probe("/readyz"), server.status()["phase"]))
            return status["phase"] == "Ready"

        server.wait_status(is_ready)
        yield server, seen


@pytest.fixture
def server(started):
    started[0].wait_ready()
    yield started[0]
    print(started[0].log[-6000:])


@pytest.fixture(scope="module")
def undisturbed(started):
    """The requests, with a stop string that one of them meets late, and their answers."""
    bodies = mixed_requests()
    bodies.append({"prompt": "Stop", "seed": 6, "max_tokens": 48, "allowed_token_ids": list(range(71, 97))})
    [(choices, _)] = run_all(started[0].url, bodies[-1:])
    bodies[-1]["stop"] = choices[0]["text"][34:40]
    answers = run_all(started[0].url, bodies)
    assert answers[-1][0][0]["finish"] == ("stop", bodies[-1]["stop"])
    return bodies, answers


def media_requests():
    embeddings, image = io.BytesIO(), io.BytesIO()
    torch.save(torch.randn(9, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0)), embeddings)
    Image.radial_gradient("L").resize((84, 56)).save(image, "PNG")
    url = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    sampling = {"seed": 7, "max_tokens": 48, "ignore_eos": True}
    return [
        sampling | {"prompt_embeds": base64.b64encode(embeddings.getvalue()).decode(), "logprobs": 1},
        sampling | {"messages": [{"role": "user", "content": content}], "logprobs": True},
    ]


def failures_since(server, epoch):
    status = server.wait_ready(after_epoch=epoch)
    return [(f["rank"], f["reason"]) for f in status["failures"] if f["epoch"] >= epoch]


def test_a_slow_load_is_no_failure_and_a_death_in_the_warm_up_is_retried(started):
    server, seen = started
    assert failures_since(server, 1) == [(1, "Exited")]
    assert (503, "Starting") in seen
    assert (200, "Starting") not in seen


@pytest.mark.parametrize(
    ("rank", "action"),
    [(0, "kill"), (1, "raise"), (2, "segfault"), (0, "freeze"), (1, "spin")],
)
def test_streams_go_on_to_the_bit(server, faults, undisturbed, rank, action):
    bodies, answers = undisturbed
    before = server.status()
    faults.arm(rank, action, after=20)
    assert run_all(server.url, bodies) == answers
    assert failures_since(server, before["epoch"]) == [(rank, REASONS[action])]
    after = server.status()
    assert not {r["pid"] for r in before["ranks"]} & {r["pid"] for r in after["ranks"]}
    failure = after["last_failure"]
    assert (failure["device"], failure["host"]) == ("cpu", socket.gethostname())
    assert failure["recovered_in"] > 0
    assert failure["message"] in server.log
    if action not in ("kill", "freeze"):
        assert f"injected_{action}" in failure["traceback"]
        assert f"injected_{action}" in server.log


def test_streams_with_embeddings_and_images_go_on(server, faults):
    epoch = server.status()["epoch"]
    answers = run_all(server.url, media_requests())
    for body, answer in zip(media_requests(), answers, strict=True):
        faults.arm(2, "kill", after=20)
        assert Stream(server.url, body).answer() == answer
    assert failures_since(server, epoch) == [(2, "Exited")] * 2


def test_when_all_ranks_are_stuck_in_one_place_none_is_named(server, faults, undisturbed):
    bodies, answers = undisturbed
    epoch = server.status()["epoch"]
    for rank in range(3):
        faults.arm(rank, "sleep", after=10)
    assert run_all(server.url, bodies[:1]) == answers[:1]
    assert failures_since(server, epoch) == [(None, "Stalled")]
    assert "injected_sleep" in server.status()["last_failure"]["traceback"]


@pytest.mark.parametrize(("rank", "number", "reason"), [(2, "SIGKILL", "Exited"), (1, "SIGSTOP", "Frozen")])
def test_an_idle_rank_is_watched_too(server, rank, number, reason):
    epoch = server.status()["epoch"]
    os.kill(server.rank_pid(rank), signal.Signals[number])
    assert failures_since(server, epoch) == [(rank, reason)]


def test_a_fault_during_a_recovery_is_named_while_new_requests_wait(server, faults, undisturbed):
    bodies, answers = undisturbed
    epoch = server.status()["epoch"]
    faults.arm(2, "freeze", at="load")
    with httpx.stream("GET", f"{server.probe_url}/status?watch=1", timeout=60) as watch:
        os.kill(server.rank_pid(0), signal.SIGKILL)
        assert "Recovering" in (json.loads(line)["phase"] for line in watch.iter_lines())
    wait_for(lambda: httpx.get(f"{server.url}/health").status_code == 503, "/health to fail")
    assert (server.probe("/readyz"), server.probe("/livez")) == (200, 200)
    assert run_all(server.url, bodies) == answers
    assert failures_since(server, epoch) == [(0, "Exited"), (2, "Frozen")]
    assert httpx.get(f"{server.url}/health").status_code == 200


@pytest.mark.parametrize(("prompt", "rank"), [(POISON, 2), (DECODE_POISON, 2), (SCHEDULER_POISON, 0)])
def test_a_request_that_kills_ranks_fails_alone(server, faults, undisturbed, prompt, rank):
    bodies, answers = undisturbed
    epoch = server.status()["epoch"]
    with faults.paced():
        bystanders = [Stream(server.url, body) for body in bodies]
        bystanders[0].flowing()
        body = {"prompt": prompt, "ignore_eos": True}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120)
    assert reply.status_code == 500
    assert [stream.answer() for stream in bystanders] == answers
    assert failures_since(server, epoch) == [(rank, "Raised")] * 3


def test_slow_steps_busy_cores_and_a_paused_machine_restart_nothing(server, faults, undisturbed):
    bodies, answers = undisturbed
    epoch = server.status()["epoch"]
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * os.cpu_count())]
    try:
        faults.arm(1, "crawl", after=5, seconds=3)
        streams = [Stream(server.url, body) for body in bodies]
        wait_for(lambda: not faults.is_armed(1))
        with paused(server):
            time.sleep(2.5)  # longer than any bound
        assert [stream.answer() for stream in streams] == answers
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert server.status()["epoch"] == epoch


def test_an_idle_group_rests(server):
    processes = [psutil.Process(server.process.pid), *server.children()]

    def rests():
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(2)
        return all(sum(p.cpu_times()[:2]) - used < 0.041 for p, used in zip(processes, before, strict=True))

    wait_for(rests, "every process to use under 2% of a core", timeout_s=20)


def test_the_supervisor_imports_no_torch(server):
    libraries = [memory.path for memory in psutil.Process(server.process.pid).memory_maps()]
    assert [path for path in libraries if "/libtorch" in path or "/numpy/" in path] == []


def test_the_status_command_shows_ranks_and_failures(server):
    def status(url):
        return subprocess.run(
            [sys.executable, "-m", "oarlock.cli", "status", url], capture_output=True, text=True
        )

    shown = status(server.probe_url)
    assert shown.returncode == 0
    assert shown.stdout.startswith("Ready  epoch ")
    assert f" {server.rank_pid(2)} " in shown.stdout
    assert server.status()["last_failure"]["message"] in shown.stdout
    assert "is not a probe port" in status(server.url).stderr


def test_the_status_command_follows_a_restart(server, tmp_path):
    epoch, output = server.status()["epoch"], tmp_path / "output"
    command = [sys.executable, "-m", "oarlock.cli", "status", server.probe_url, "--watch"]
    with output.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as watch:
        try:
            wait_for(lambda: f"Ready  epoch {epoch} " in output.read_text(), "the first table")
            os.kill(server.rank_pid(1), signal.SIGKILL)
            wait_for(lambda: f"Ready  epoch {epoch + 1} " in output.read_text(), "the recovery")
        finally:
            watch.terminate()
    assert "Traceback" not in output.read_text()


@pytest.mark.parametrize(
    ("number", "reason"), [("SIGKILL", "Exited"), ("SIGSTOP", "Frozen"), ("SIGUSR2", "Stalled")]
)
def test_a_dead_or_hung_api_process_is_replaced(server, faults, undisturbed, number, reason):
    bodies, answers = undisturbed
    epoch = server.status()["epoch"]
    api = child_process(server, "oarlock.server")
    family = [api, *api.children(recursive=True)]
    with faults.paced():
        stream = Stream(server.url, LONG).flowing()
        api.send_signal(signal.Signals[number])
        assert isinstance(stream.wait().error, httpx.TransportError)
    assert run_all(server.url, bodies[:2]) == answers[:2]  # sent while no API process runs
    assert failures_since(server, epoch) == [(None, reason)]
    wait_for(lambda: not any(map(is_running, family)), "its helpers to end")


def test_the_log_is_json(server):
    records = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    assert {"supervisor", "api", "rank 0", "rank 2"} <= {record["process"] for record in records}


def test_no_process_outlives_a_killed_supervisor(server, faults):
    with faults.paced():
        stream = Stream(server.url, LONG).flowing()
        descendants = server.descendants()
        assert not [m.path for p in server.children() for m in p.memory_maps() if _is_named_memory(m.path)]
        os.kill(server.rank_pid(1), signal.SIGSTOP)
        server.process.kill()
        assert stream.wait().error
    wait_for(lambda: not any(map(is_running, descendants)), "every child to end", timeout_s=30)
    for port in (server.port, server.port + 1):
        socket.create_server(("127.0.0.1", port)).close()


def _is_named_memory(path):
    """It would be left behind."""
    return path.startswith("/dev/shm/") and os.path.exists(path)
