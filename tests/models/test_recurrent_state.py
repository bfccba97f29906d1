"""A Mamba layer's state lives in its request's seat. No way of leaving may keep a seat or taint it."""

import json
import os
import random
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from oarlock.config.engine import EngineConfig
from oarlock.messages.requests import Abort, Load, Request, Sampling
from support.offline import Ranks
from support.oracle import expected_logits, random_tokens
from support.servers import serve, wait_for

POOL_TOKENS = 256
GREEDY = {"model": "jamba", "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def assert_greedy(folder, prompt, tokens):
    assert tokens == expected_logits(folder, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()


def test_aborting_every_running_request_a_thousand_times_leaks_nothing(tiny):
    config = EngineConfig(model=str(tiny("jamba")), dtype="float32", max_num_seqs=2)
    prompt, endless = random_tokens(3), Sampling(max_tokens=2000)
    with Ranks(config) as ranks:
        for first_id in range(0, 2000, 2):
            ids, answered = {first_id, first_id + 1}, set()
            ranks.send([Request(id=i, prompt=prompt, sampling=endless) for i in ids])
            while not ids <= answered:
                answered |= {output.request_id for output in ranks.receive().outputs}
            assert ranks.load.num_running == 2
            ranks.send([Abort(i) for i in ids])
            while ranks.receive().load.num_running:
                pass
            assert ranks.load == Load(num_step_tokens=ranks.load.num_step_tokens)
        [answer] = ranks.generate([Request(id=2000, prompt=prompt, sampling=Sampling(max_tokens=16))])
    assert_greedy(tiny("jamba"), prompt, answer.tokens)


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--served-model-name", "jamba", "--dtype", "float32", "--max-num-seqs", 2]
    flags += ["--num-gpu-blocks-override", POOL_TOKENS // 16, "--max-num-batched-tokens", 32]
    with serve(tiny("jamba"), *flags) as server, httpx.Client(base_url=server.url, timeout=120) as client:
        server.client, server.num_kills = client, 0
        yield server


def complete(server, prompt, max_tokens=16):
    return server.client.post("/v1/completions", json=GREEDY | {"prompt": prompt, "max_tokens": max_tokens})


def metric(server, name):
    return float(re.search(rf"^vllm:{name}\S* (\S+)$", server.client.get("/metrics").text, re.M)[1])


def wait_until_nothing_is_held(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_for(lambda: not any(metric(server, name) for name in gauges), "every seat and block to be free")


def assert_answers_as_transformers(server, folder, prompt):
    assert_greedy(folder, prompt, complete(server, prompt).json()["choices"][0]["token_ids"])
    assert server.status()["restarts"] == server.num_kills


def test_lone_request_that_nearly_fills_the_pool_is_refused_or_never_preempted(server):
    before = metric(server, "num_preemptions_total")
    for length in range(224, POOL_TOKENS + 1):
        reply = complete(server, random_tokens(length))
        if length + 16 <= POOL_TOKENS:
            assert reply.json()["usage"]["completion_tokens"] == 16
        else:
            assert reply.status_code == 400
    assert metric(server, "num_preemptions_total") == before


def test_closing_both_streams_frees_both_seats(server, tiny):
    body = GREEDY | {"prompt": random_tokens(5), "max_tokens": 250, "stream": True}
    for _ in range(20):
        with ExitStack() as streams:
            replies = [
                streams.enter_context(server.client.stream("POST", "/v1/completions", json=body))
                for _ in "ab"
            ]
            lines = [reply.iter_lines() for reply in replies]
            assert all(next(stream).startswith("data: {") for stream in lines)
        wait_until_nothing_is_held(server)
    assert_answers_as_transformers(server, tiny("jamba"), random_tokens(9))


def test_requests_that_share_a_prefix_and_leave_at_any_moment_hold_nothing(server, tiny):
    prefix = random_tokens(200)
    assert complete(server, prefix).status_code == 200

    def send_and_leave(seed):
        body = json.dumps(GREEDY | {"prompt": prefix + random_tokens(4, seed), "max_tokens": 50})
        head = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            time.sleep(random.Random(seed).uniform(0, 0.03))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send_and_leave, range(50)))
    # A hit on the prefix's KV alone would skip the Mamba layers' state, and change this answer.
    assert_answers_as_transformers(server, tiny("jamba"), prefix + random_tokens(4))
    wait_until_nothing_is_held(server)


def test_stream_goes_on_with_rebuilt_state_after_its_rank_is_killed(server, tiny):
    prompt, tokens, before = random_tokens(5), [], server.status()
    body = GREEDY | {"prompt": prompt, "max_tokens": 250, "stream": True}
    with server.client.stream("POST", "/v1/completions", json=body) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                if not server.num_kills:
                    os.kill(before["ranks"][0]["pid"], signal.SIGKILL)
                    server.num_kills += 1
                tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
    server.wait_ready(after_epoch=before["epoch"])
    assert len(tokens) == 250
    assert_greedy(tiny("jamba"), prompt, tokens)
    assert "Mapped the weights from the last start" in server.log
