"""What `LLM` returns."""

from dataclasses import dataclass

from oarlock.messages.requests import Logprobs
from oarlock.server.journal.job import Choice, Job, Piece, by_choice, ranked
from oarlock.server.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Seconds on `time.monotonic`."""

    arrival_time: float
    first_scheduled_time: float
    first_token_time: float
    finished_time: float


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int


def request_output(
    request_id: str, job: Job, pieces: list[Piece], tokenizer: Tokenizer, detokenize: bool
) -> RequestOutput:
    def table(token: int, logprobs: Logprobs) -> dict[int, Logprob]:
        return {
            id: Logprob(value, rank, tokenizer.token_text(id)) for id, value, rank in ranked(token, logprobs)
        }

    def completion(choice: Choice, pieces: list[Piece]) -> CompletionOutput:
        scores = [piece.logprobs for piece in pieces if piece.logprobs]
        return CompletionOutput(
            index=choice.index,
            text="".join(piece.text for piece in pieces) if detokenize else "",
            token_ids=choice.generated,
            cumulative_logprob=sum(score.logprob for score in scores) if scores else None,
            logprobs=list(map(table, choice.generated, scores)) or None,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )

    first = job.choices[0]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    if first.request.sampling.prompt_logprobs is not None:
        prompt_logprobs = [None, *map(table, first.prompt.tokens[1:], first.prompt_logprobs or [])]
    finished_at = max(choice.last_token_at for choice in job.choices)
    return RequestOutput(
        request_id=request_id,
        prompt=first.prompt.text,
        prompt_token_ids=first.prompt.tokens,
        prompt_logprobs=prompt_logprobs,
        outputs=[completion(*group) for group in by_choice(job, pieces)],
        finished=True,
        metrics=RequestMetrics(job.arrived_at, first.started_at, first.first_token_at, finished_at),
        num_cached_tokens=first.num_cached_tokens,
    )
