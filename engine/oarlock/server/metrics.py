"""vLLM's metrics and a few of oarlock's, as Prometheus text.

Routers scrape twenty times a second and every token is timed, so values are plain numbers with no locks, and
a histogram's lines are made again only after it changes.
"""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from oarlock.messages.requests import Load

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# fmt: off
_FIRST_TOKEN_S = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20,
                  40, 80, 160, 640, 2560]
_TOKEN_S = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_REQUEST_S = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
# fmt: on
_RECOVERY_S = [0.25, 0.5, 1, 2, 3, 5, 10, 15, 20, 30, 60, 120]


def _labels(**labels: object) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    return ",".join(f'{name}="{str(value).translate(escapes)}"' for name, value in labels.items())


def _header(name: str, kind: str, help: str) -> str:
    return f"# HELP {name} {help}\n# TYPE {name} {kind}\n"


class Number:
    def __init__(self, name: str, help: str, labels: str) -> None:
        kind = "counter" if name.endswith("_total") else "gauge"
        self._start = f"{_header(name, kind, help)}{name}{{{labels}}} "
        self.value: float = 0

    def text(self) -> str:
        return f"{self._start}{self.value}\n"


class Tally:
    """A counter with more labels, whose values the server chooses from a few."""

    def __init__(self, name: str, help: str, labels: str, *label_names: str) -> None:
        self._header = _header(name, "counter", help)
        own_labels = ",".join(f'{label}="%s"' for label in label_names)
        self._line = f"{name}{{{labels.replace('%', '%%')}{labels and ','}{own_labels}}} %d\n"
        self.counts: Counter[tuple[str, ...]] = Counter()

    def text(self) -> str:
        return self._header + "".join(self._line % (*key, count) for key, count in self.counts.items())


class Histogram:
    def __init__(self, name: str, help: str, labels: str, bounds: list[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._text = ""
        series = [f'_bucket{{{labels},le="{le}"}}' for le in [*map(float, bounds), "+Inf"]]
        series += [f"_count{{{labels}}}", f"_sum{{{labels}}}"]
        lines = "".join(f"{name}{line.replace('%', '%%')} %s\n" for line in series)
        self._form = _header(name, "histogram", help) + lines

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._text = ""

    def text(self) -> str:
        if not self._text:
            totals = list(accumulate(self._counts))
            self._text = self._form % (*totals, totals[-1], self._sum)
        return self._text


class Metrics:
    def __init__(
        self, model_name: str, max_model_len: int, num_blocks: int, cache_settings: dict[str, object]
    ) -> None:
        labels = _labels(engine=0, model_name=model_name)
        self._num_blocks = num_blocks

        def number(name: str, help: str) -> Number:
            return Number(name, help, labels)

        def seconds(name: str, help: str, bounds: list[float] = _REQUEST_S) -> Histogram:
            return Histogram(f"{name}_seconds", help, labels, bounds)

        def tokens(name: str, help: str) -> Histogram:
            steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
            return Histogram(name, help, labels, [step for step in steps if step <= max_model_len])

        self.running = number("vllm:num_requests_running", "Choices in the running batch.")
        self.waiting = number("vllm:num_requests_waiting", "Choices that wait for the scheduler.")
        self.cache_usage = number("vllm:kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.")
        self.gpu_cache_usage = number("vllm:gpu_cache_usage_perc", "The same, as older routers name it.")
        self.cache_info = Number(
            "vllm:cache_config_info",
            "The KV cache's settings.",
            _labels(engine=0, num_gpu_blocks=num_blocks, **cache_settings),
        )
        self.cache_info.value = 1
        self.prompt_tokens = number("vllm:prompt_tokens_total", "Prompt tokens processed.")
        self.generation_tokens = number("vllm:generation_tokens_total", "Tokens generated.")
        self.preemptions = number("vllm:num_preemptions_total", "Choices that gave up their blocks.")
        self.cache_queries = number("vllm:prefix_cache_queries_total", "Tokens sought in the prefix cache.")
        self.cache_hits = number("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.")
        self.finished = Tally("vllm:request_success_total", "Choices ended.", labels, "finished_reason")
        self.finished.counts.update({(reason,): 0 for reason in ("stop", "length", "abort", "error")})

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
        self.max_tokens = tokens("vllm:request_params_max_tokens", "A choice's max_tokens.")
        self.n = Histogram("vllm:request_params_n", "A request's n.", labels, [1, 2, 5, 10, 20])
        self.step_tokens = Histogram(
            "vllm:iteration_tokens_total", "Tokens in a step.", labels, [1, *(2**k for k in range(3, 15))]
        )
        self.http_requests = Tally("http_requests_total", "HTTP answers.", "", "handler", "method", "status")

        self.ready = number("oarlock:group_ready", "1 while the group can generate.")
        self.epoch = number("oarlock:epoch", "Rises at each start of the ranks.")
        self.recoveries = number("oarlock:recoveries_total", "Times that lost ranks came back.")
        self.recovery_time = seconds("oarlock:recovery", "Ranks lost to ranks back.", _RECOVERY_S)
        self.resubmitted = number("oarlock:resubmitted_requests_total", "Choices carried over a recovery.")
        self.journal_bytes = number("oarlock:journal_bytes", "Memory that open requests hold, estimated.")

        self._all = [value for value in vars(self).values() if isinstance(value, Number | Tally | Histogram)]

    def set_load(self, load: Load, num_open_choices: int) -> None:
        self.running.value = load.num_running
        # Choices also wait on their way to the scheduler, and through a recovery.
        self.waiting.value = max(load.num_waiting, num_open_choices - load.num_running)
        self.cache_usage.value = self.gpu_cache_usage.value = load.num_used_blocks / self._num_blocks

    def text(self) -> str:
        return "".join([metric.text() for metric in self._all])
