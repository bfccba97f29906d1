import httpx

from support.servers import serve


def test_one_step_that_outlasts_the_stall_bound_restarts_nothing(llama):
    deep = ("--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 150}', "--num-threads", 1)
    with serve(llama, *deep, "--max-num-batched-tokens", 2048, "--stalled-timeout", 2) as server:
        body = {"prompt": [70] * 2000, "max_tokens": 1}
        assert httpx.post(f"{server.url}/v1/completions", json=body, timeout=200).status_code == 200
        status = server.status()
        assert (status["failures"], status["ranks"][0]["step"]) == ([], 1)
