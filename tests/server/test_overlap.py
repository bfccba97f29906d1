"""Requests that are open together share no state and no fate."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import wait_for


def together(api, requests):
    with ThreadPoolExecutor(len(requests)) as pool, api.paused():
        answers = pool.map(lambda fields: api.choice(**fields), requests)
        api.wait_until_waiting(len(requests))
    return list(answers)


def test_an_answer_does_not_depend_on_its_batch_mates(api):
    kinds = [
        {},
        {"logprobs": 0},
        {"logprobs": 5},
        {"echo": True, "logprobs": 1},
        {"temperature": 1, "seed": 314},
        {"temperature": 0.8, "top_k": 7, "seed": 1},
        {"temperature": 1, "top_p": 0.6, "seed": 2},
        {"repetition_penalty": 1.5, "logit_bias": {60: 2}, "bad_words": ["ee"], "min_tokens": 9},
    ]
    requests = [{"max_tokens": 48} | kind for kind in kinds]
    unseeded = [{"max_tokens": 48, "temperature": 1}] * 3
    assert together(api, requests + unseeded)[:-3] == [api.choice(**fields) for fields in requests]


def test_requests_that_overfill_the_pool_are_preempted_a_few_times_and_unchanged(api):
    requests = [{"prompt": [50 + i] * 100, "max_tokens": 150, "ignore_eos": True} for i in range(8)]
    before = api.metric("vllm:num_preemptions_total")
    answers = together(api, requests)
    assert 1 <= api.metric("vllm:num_preemptions_total") - before <= 2 * len(requests)
    assert answers == [api.choice(**fields) for fields in requests]


def test_requests_with_one_id_get_their_own_answers_and_close_alone(api):
    twin = {"X-Request-Id": "twin"}
    requests = [{"prompt": f"Twin number {i}", "request_id": "twin"} for i in range(40)]
    with ThreadPoolExecutor(len(requests)) as pool, api.paused():
        leavers = [api.send_raw(headers="X-Request-Id: twin\r\n", stream=True) for _ in range(10)]
        responses = pool.map(lambda fields: api.post(headers=twin, **fields), requests)
        api.wait_until_waiting(50)
        for connection in leavers:
            connection.close()
        api.wait_until_waiting(40)
    for fields, response in zip(requests, responses, strict=True):
        assert (response.json()["id"], response.headers["x-request-id"]) == ("cmpl-twin", "twin")
        assert response.json()["choices"] == [api.choice(**fields)]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_running_choices(api, stream):
    def num_aborted():
        return api.metric("vllm:request_success_total", finished_reason="abort")

    before = num_aborted()
    with api.send_raw(stream=stream, n=2000, temperature=1, max_tokens=240, ignore_eos=True):
        wait_for(lambda: api.metric("vllm:num_requests_running"), "the choices to run")
    api.wait_until_empty()
    assert num_aborted() - before > 1000


def test_a_client_that_reads_nothing_holds_up_no_one(api):
    expected = api.choice()
    large = {"n": 40, "temperature": 1, "max_tokens": 200, "ignore_eos": True, "logprobs": 20}
    before = api.metric("vllm:generation_tokens_total")
    with api.send_raw(stream=True, return_tokens_as_token_ids=True, **large):
        wait_for(lambda: api.metric("vllm:generation_tokens_total") == before + 8000, "its tokens")
        assert api.choice() == expected
