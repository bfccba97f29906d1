"""From a request's sampling fields to values that no kernel can trip on."""

from oarlock.messages.requests import Sampling
from oarlock.server import limits
from oarlock.server.admission.bodies import GenerationBody
from oarlock.server.admission.defaults import Defaults, sampling_set_in
from oarlock.server.admission.prompts import check_token_ids
from oarlock.server.errors import BadRequest
from oarlock.server.text.work import TextWork

MIN_TEMPERATURE = 0.01  # below it, sampling is greedy, and no division can overflow
MIN_TOP_P = 1e-9  # keeps just the likeliest token, as any less would, but is not 0 in float32
MAX_BIAS = 100.0


class SamplingReader:
    def __init__(self, text: TextWork, defaults: Defaults, vocab_size: int, max_logprobs: int) -> None:
        self._text = text
        self._defaults = defaults
        self._vocab_size = vocab_size
        self._max_logprobs = vocab_size if max_logprobs == -1 else min(max_logprobs, vocab_size)
        self.end_token_ids = [id for id in defaults.end_token_ids if 0 <= id < vocab_size]

    def logprobs(self, asked: int | None, num_choices: int, param: str) -> int | None:
        if asked is None:
            return None
        count = self._vocab_size if asked == -1 else int(asked)
        if count > self._max_logprobs:
            raise BadRequest(
                f"`{param}` asks for {count}, but --max-logprobs is {self._max_logprobs}.", param
            )
        if num_choices > 1 and num_choices * count > limits.MAX_LOGPROBS_PER_TOKEN:
            raise BadRequest(
                f"Choices times `{param}` may be {limits.MAX_LOGPROBS_PER_TOKEN} at most.", param
            )
        return count

    async def read(self, body: GenerationBody, constrained: bool) -> Sampling:
        """All but the length, the seed and the logprobs."""
        if body.best_of not in (None, body.n):
            raise BadRequest("`best_of` is implemented only when it equals `n`.", "best_of")
        values = self._defaults.sampling | sampling_set_in(body)
        if values["temperature"] == 0 and body.n > 1:
            raise BadRequest(f"`n` is {body.n}, but must be 1 when `temperature` is 0.", "n")
        if values["temperature"] < MIN_TEMPERATURE:
            values |= {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
        values["top_p"] = max(values["top_p"], MIN_TOP_P)
        values["top_k"] = values["top_k"] if 0 < values["top_k"] < self._vocab_size else 0

        check_token_ids(body.logit_bias, self._vocab_size, "logit_bias")
        check_token_ids(body.stop_token_ids, self._vocab_size, "stop_token_ids")
        check_token_ids(body.allowed_token_ids or (), self._vocab_size, "allowed_token_ids")
        # A finished grammar allows nothing but an end token, so it cannot be ignored there.
        ends = self.end_token_ids if constrained or not body.ignore_eos else []
        sampling = Sampling(
            max_tokens=0,
            min_tokens=body.min_tokens,
            stop_token_ids=sorted({*body.stop_token_ids, *ends}),
            logit_bias={id: max(-MAX_BIAS, min(bias, MAX_BIAS)) for id, bias in body.logit_bias.items()},
            allowed_token_ids=body.allowed_token_ids and sorted(set(body.allowed_token_ids)),
            bad_words=await self._encode_bad_words(body.bad_words),
            **values,
        )
        _check_a_token_is_left(sampling)
        return sampling

    async def _encode_bad_words(self, words: list[str]) -> list[list[int]]:
        """A word has other tokens after a space than at the start of a line, and both are banned."""
        forms = {space + (word.lstrip() or word) for word in words for space in ("", " ")}
        encoded = [ids for ids in await self._text.encode(sorted(forms), False, "bad_words") if ids]
        for ids in encoded:
            check_token_ids(ids, self._vocab_size, "bad_words")
        return encoded


def _check_a_token_is_left(sampling: Sampling) -> None:
    if not sampling.allowed_token_ids:
        return
    banned = {ids[0] for ids in sampling.bad_words if len(ids) == 1}
    banned.update(sampling.stop_token_ids if sampling.min_tokens else ())
    if banned.issuperset(sampling.allowed_token_ids):
        raise BadRequest(
            "`bad_words` or `min_tokens` rules out all of `allowed_token_ids`.", "allowed_token_ids"
        )
