"""vLLM's metrics, and a few of oarlock's."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from prometheus_client import Counter, Gauge, Histogram, generate_latest

from oarlock.messages.requests import Load

Kind = TypeVar("Kind", Counter, Gauge, Histogram)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# fmt: off
_FIRST_TOKEN_S = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20,
                  40, 80, 160, 640, 2560]
_TOKEN_S = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_REQUEST_S = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
# fmt: on
_RECOVERY_S = [0.25, 0.5, 1, 2, 3, 5, 10, 15, 20, 30, 60, 120]


class Series(Generic[Kind]):
    """Routers scrape twenty times a second, so a metric's text is made again only after it changes."""

    def __init__(self, family: Kind, labels: dict[str, object], has_more_labels: bool = False) -> None:
        self.family: Kind = family
        self._labels = list(labels.values())
        self._only: Any = None if has_more_labels else family.labels(*self._labels)
        self._level = 0.0
        self._text = b""

    def add(self: "Series[Counter]", amount: int, *more_labels: str) -> None:
        if more_labels:
            self.family.labels(*self._labels, *more_labels).inc(amount)
        elif amount:
            self._only.inc(amount)
        else:
            return
        self._text = b""

    def set(self: "Series[Gauge]", level: float) -> None:
        if level != self._level:
            self._only.set(level)
            self._level, self._text = level, b""

    def observe(self: "Series[Histogram]", value: float) -> None:
        self._only.observe(value)
        self._text = b""

    def text(self) -> bytes:
        self._text = self._text or generate_latest(self.family)
        return self._text


class Metrics:
    def __init__(
        self, model_name: str, max_model_len: int, num_blocks: int, cache_settings: dict[str, object]
    ) -> None:
        common: dict[str, object] = {"engine": 0, "model_name": model_name}
        self._num_blocks = num_blocks

        def gauge(name: str, help: str, labels: dict[str, object] = common) -> Series[Gauge]:
            return Series(Gauge(name, help, labels, registry=None), labels)

        def counter(name: str, help: str, *more: str, labels: dict[str, object] = common) -> Series[Counter]:
            return Series(Counter(name, help, [*labels, *more], registry=None), labels, bool(more))

        def histogram(name: str, help: str, bounds: Sequence[float]) -> Series[Histogram]:
            return Series(Histogram(name, help, common, registry=None, buckets=bounds), common)

        def seconds(name: str, help: str, bounds: Sequence[float] = _REQUEST_S) -> Series[Histogram]:
            return histogram(f"{name}_seconds", help, bounds)

        def tokens(name: str, help: str) -> Series[Histogram]:
            steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
            return histogram(name, help, [step for step in steps if step <= max_model_len])

        self.running = gauge("vllm:num_requests_running", "Choices in the running batch.")
        self.waiting = gauge("vllm:num_requests_waiting", "Choices that wait for the scheduler.")
        self.cache_usage = gauge("vllm:kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.")
        self.gpu_cache_usage = gauge("vllm:gpu_cache_usage_perc", "The same, as older routers name it.")
        self.cache_info = gauge(
            "vllm:cache_config_info",
            "The KV cache's settings.",
            {"engine": 0, "num_gpu_blocks": num_blocks} | cache_settings,
        )
        self.cache_info.set(1)
        self.prompt_tokens = counter("vllm:prompt_tokens_total", "Prompt tokens processed.")
        self.generation_tokens = counter("vllm:generation_tokens_total", "Tokens generated.")
        self.preemptions = counter("vllm:num_preemptions_total", "Choices that gave up their blocks.")
        self.cache_queries = counter("vllm:prefix_cache_queries_total", "Tokens sought in the prefix cache.")
        self.cache_hits = counter("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.")
        self.finished = counter("vllm:request_success_total", "Choices ended.", "finished_reason")
        for reason in ("stop", "length", "abort", "error"):
            self.finished.add(0, reason)

        self.first_token = seconds("vllm:time_to_first_token", "Arrival to first token.", _FIRST_TOKEN_S)
        self.inter_token = seconds("vllm:inter_token_latency", "One token to the next.", _TOKEN_S)
        self.per_token = seconds("vllm:request_time_per_output_token", "A choice's mean.", _TOKEN_S)
        self.end_to_end = seconds("vllm:e2e_request_latency", "Arrival to last token.")
        self.queue_time = seconds("vllm:request_queue_time", "Arrival to first step.")
        self.inference_time = seconds("vllm:request_inference_time", "First step to last token.")
        self.prefill_time = seconds("vllm:request_prefill_time", "First step to first token.")
        self.decode_time = seconds("vllm:request_decode_time", "First token to last token.")
        self.prompt_length = tokens("vllm:request_prompt_tokens", "A choice's prompt tokens.")
        self.answer_length = tokens("vllm:request_generation_tokens", "A choice's generated tokens.")
        self.longest_answer = tokens("vllm:request_max_num_generation_tokens", "A request's longest choice.")
        self.max_tokens = tokens("vllm:request_params_max_tokens", "A choice's max_tokens.")
        self.n = histogram("vllm:request_params_n", "A request's n.", [1, 2, 5, 10, 20])
        self.step_tokens = histogram(
            "vllm:iteration_tokens_total", "Tokens in a step.", [1, *(2**k for k in range(3, 15))]
        )
        self.http_requests = counter(
            "http_requests_total", "HTTP answers.", "handler", "method", "status", labels={}
        )

        self.ready = gauge("oarlock:group_ready", "1 while the group can generate.")
        self.epoch = gauge("oarlock:epoch", "Rises at each start of the ranks.")
        self.recoveries = counter("oarlock:recoveries_total", "Times that lost ranks came back.")
        self.recovery_time = seconds("oarlock:recovery", "Ranks lost to ranks back.", _RECOVERY_S)
        self.resubmitted = counter("oarlock:resubmitted_requests_total", "Choices carried over a recovery.")
        self.journal_bytes = gauge("oarlock:journal_bytes", "Memory that open requests hold, estimated.")

        self._all = [value for value in vars(self).values() if isinstance(value, Series)]

    def set_load(self, load: Load, num_open_choices: int) -> None:
        self.running.set(load.num_running)
        # Choices also wait on their way to the scheduler, and through a recovery.
        self.waiting.set(max(load.num_waiting, num_open_choices - load.num_running))
        for usage in (self.cache_usage, self.gpu_cache_usage):
            usage.set(load.num_used_blocks / self._num_blocks)

    def text(self) -> bytes:
        return b"".join([metric.text() for metric in self._all])
