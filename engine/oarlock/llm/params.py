import dataclasses
from typing import Any

import msgspec

from oarlock.server.admission.bodies import CompletionBody
from oarlock.server.admission.decoding import read_body
from oarlock.server.errors import BadRequest
from oarlock.server.grammar.constraint import StructuredOutputsParams


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """The fields of an HTTP request, under the same names and with the same ranges."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # an answer also ends with the context
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.fields()

    def clone(self) -> "SamplingParams":
        return dataclasses.replace(self)

    def fields(self) -> dict[str, Any]:
        """As a request's body. Checked each time, because callers change parameters after making them."""
        fields = plain(vars(self))
        body = read_body(fields, CompletionBody)
        if body.max_tokens == 0:
            raise BadRequest("`max_tokens` must be at least 1.", "max_tokens")
        return fields | {"max_tokens": body.max_tokens}


def plain(fields: dict[str, Any]) -> dict[str, Any]:
    """A caller's values as JSON's types. NumPy's and torch's numbers and arrays are among what they pass."""

    def to_list(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise BadRequest(f"A request cannot hold a value of type {type(value).__name__}.")
        return value.tolist()

    builtins: dict[str, Any] = msgspec.to_builtins(fields, enc_hook=to_list, str_keys=True)
    msgspec.json.encode(builtins)  # raises a ValueError for text that is not Unicode
    return builtins
