"""Faults for real servers, and streams to watch them with."""

import contextlib
import json
import os
import threading
import time
from pathlib import Path

import httpx
import psutil

from support.servers import wait_for

SHORT_BOUNDS = ("--frozen-timeout", 1, "--stalled-timeout", 2, "--unreachable-timeout", 2)
REASONS = {
    "kill": "Exited",
    "segfault": "Exited",
    "raise": "Raised",
    "freeze": "Frozen",
    "spin": "Stalled",
    "sleep": "Stalled",
    "hold_gil": "Stalled",
}
_http = httpx.Client(timeout=200, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


class Faults:
    """Start a server with `env`, then arm its ranks."""

    def __init__(self, folder):
        self.folder = Path(folder)
        paths = [str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH")]
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "INJECTED_FAULTS": str(folder)}

    def arm(self, rank, action, at="step", after=0, **details):
        """When the rank has passed `at` (step, load or warm_up) `after` times: once, unless `always`."""
        draft = self.folder / "draft"
        draft.write_text(json.dumps({"action": action, "at": at, "after": after, **details}))
        draft.replace(self.folder / f"rank{rank}")

    def is_armed(self, rank):
        return (self.folder / f"rank{rank}").exists()

    @property
    def fired_at(self):
        return float((self.folder / "fired").read_text())

    @contextlib.contextmanager
    def paced(self):
        """Slows each step, so that a long stream is still open when a fault from outside lands."""
        (self.folder / "pace").touch()
        try:
            yield
        finally:
            (self.folder / "pace").unlink()


@contextlib.contextmanager
def paused(*servers):
    """Stops every process of these members, as a paused machine would."""
    processes = [p for server in servers for p in (psutil.Process(server.process.pid), *server.descendants())]
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in reversed(processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def child_process(server, module):
    """The supervisor's child that runs `python -m module`."""
    children = server.children()
    [child] = [c for c in children if not c.name().startswith("oarlock-rank") and module in c.cmdline()]
    return child


class Stream:
    """A streamed request, read on a thread."""

    def __init__(self, url, body):
        self.choices = {}  # by index: all that was sent, however it was cut into chunks
        self.arrivals = []
        self.status_code = self.error = self.usage = None
        self.done = False
        self._thread = threading.Thread(target=self._read, args=(url, body), daemon=True)
        self._thread.start()

    def flowing(self):
        """Waits for one more chunk."""
        count = len(self.arrivals)
        wait_for(lambda: len(self.arrivals) > count or not self._thread.is_alive(), "a token")
        assert len(self.arrivals) > count, f"the stream ended: {self.error}"
        return self

    def wait(self):
        self._thread.join()
        return self

    def answer(self):
        self.wait()
        assert self.done and self.error is None, self.error
        return self.choices, self.usage

    def _read(self, url, body):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = body | {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        try:
            with _http.stream("POST", url + path, json=body) as reply:
                self.status_code = reply.status_code
                if reply.status_code != 200:
                    self.error = json.loads(reply.read())["error"]
                    return
                for line in filter(lambda line: line.startswith("data: "), reply.iter_lines()):
                    self.done = line == "data: [DONE]"
                    if not self.done:
                        self._take(json.loads(line.removeprefix("data: ")))
        except httpx.TransportError as error:
            self.error = error

    def _take(self, event):
        self.error = event.get("error") or self.error
        if usage := event.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
        for chunk in event.get("choices", []):
            choice = self.choices.setdefault(chunk["index"], {"text": "", "tokens": [], "logprobs": []})
            logprobs = chunk.get("logprobs") or {}
            choice["text"] += chunk.get("text") or chunk.get("delta", {}).get("content") or ""
            choice["tokens"] += chunk.get("token_ids") or []
            choice["logprobs"] += logprobs.get("content") or logprobs.get("top_logprobs") or []
            choice["finish"] = chunk.get("finish_reason"), chunk.get("stop_reason")
            if chunk.get("token_ids"):
                self.arrivals.append(time.monotonic())


def run_all(url, bodies):
    return [stream.answer() for stream in [Stream(url, body) for body in bodies]]


def mixed_requests(length=48):
    """Between them, every feature whose state must be rebuilt after a restart, but for media."""
    plain = {"prompt": "A river is", "max_tokens": length, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": length}
    return [
        plain | {"temperature": 0, "logprobs": 3, "echo": True},
        plain | {"prompt": "The sea and the rain. " * 12, "seed": 1, "n": 3, "top_p": 0.9, "top_k": 50},
        plain | {"seed": 2, "repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4},
        plain
        | {"seed": 3, "min_p": 0.02, "logit_bias": {"70": 3}, "bad_words": ["a", "to"], "stop": ["never"]},
        chat | {"seed": 4, "min_tokens": length - 8, "logprobs": True, "top_logprobs": 2},
        chat | {"seed": 5, "structured_outputs": {"regex": "([a-f]{3}[0-9], and so on: ){30}"}},
    ]
