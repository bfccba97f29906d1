"""A client of a test server's API."""

import contextlib
import json
import socket

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.servers import wait_for

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# For servers whose ranks a test pauses.
PATIENT = ("--frozen-timeout", 600, "--stalled-timeout", 600)


def user(content):
    return [{"role": "user", "content": content}]


def with_defaults(path, fields):
    prompt = {"messages": user("Good morning")} if path == CHAT else {"prompt": "A river is"}
    return prompt | {"max_tokens": 8, "temperature": 0} | fields


def read_events(text):
    *events, done = [event.removeprefix("data: ") for event in text.removesuffix("\n\n").split("\n\n")]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


class Api:
    def __init__(self, server, url=None, **options):
        self.server = server
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=url or server.url, timeout=120, trust_env=False, limits=limits, **options
        )

    def post(self, path=COMPLETIONS, headers=None, **fields):
        return self.http.post(path, json=with_defaults(path, fields), headers=headers)

    def answer(self, path=COMPLETIONS, **fields):
        response = self.post(path, **fields)
        assert response.status_code == 200, response.text
        return read_events(response.content.decode()) if fields.get("stream") else response.json()

    def choice(self, path=COMPLETIONS, **fields):
        [choice] = self.answer(path, **fields)["choices"]
        return choice

    def tokens(self, path=COMPLETIONS, **fields):
        return self.choice(path, return_token_ids=True, **fields)["token_ids"]

    def refusal(self, path=COMPLETIONS, status=400, **fields):
        response = self.post(path, **fields)
        assert response.status_code == status, response.text
        assert response.json()["error"]["code"] == status
        return response.json()["error"]

    def tokenize(self, text):
        return self.http.post("/tokenize", json={"prompt": text}).json()["tokens"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        [value] = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def wait_until_empty(self):
        names = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        wait_for(lambda: not any(map(self.metric, (*names, "oarlock:journal_bytes"))), "all to be freed")

    def wait_until_waiting(self, num_choices):
        wait_for(lambda: self.metric("vllm:num_requests_waiting") == num_choices, "the requests to wait")

    @contextlib.contextmanager
    def paused(self):
        """Holds the ranks still, so that requests overlap however fast the model is."""
        self.wait_until_empty()
        rank = psutil.Process(self.server.rank_pid(0))
        rank.suspend()
        try:
            yield
        finally:
            rank.resume()

    def send_raw(self, path=COMPLETIONS, headers="", **fields):
        """A connection whose request is sent, and whose answer is not read."""
        body = json.dumps(with_defaults(path, fields))
        connection = socket.create_connection(("127.0.0.1", self.server.port), timeout=120)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
        connection.sendall((head + body).encode())
        return connection
