"""The answers' JSON. These types write it, and describe it on the OpenAPI page.

What was not asked for is null in a whole answer, and is left out of a stream's events.
"""

from typing import Any, Generic, TypeVar

from msgspec import UNSET, Struct, UnsetType

ChoiceShape = TypeVar("ChoiceShape")


class RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class CompletionLogprobs(Struct):
    text_offset: list[int] = []
    token_logprobs: list[float | None] = []
    tokens: list[str] = []
    top_logprobs: list[dict[str, float] | None] = []


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    token_ids: list[int] | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatMessage(Struct):
    role: str
    content: str | None
    reasoning: str | None
    tool_calls: list[dict[str, Any]] | UnsetType = UNSET
    refusal: None = None


class ChatDelta(Struct, omit_defaults=True):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = []


class ChatChoice(Struct):
    index: int
    message: ChatMessage | UnsetType = UNSET
    delta: ChatDelta | UnsetType = UNSET  # in a stream
    logprobs: ChatLogprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    token_ids: list[int] | UnsetType | None = UNSET


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | UnsetType = UNSET


class Answer(Struct, Generic[ChoiceShape]):
    """A whole answer, or one event of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[ChoiceShape]
    usage: Usage | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET  # these three are a chat's
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class ModelCard(Struct, kw_only=True):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "oarlock"
    root: str
    parent: None = None
    max_model_len: int
    permission: list[dict[str, Any]] = []


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


class Version(Struct):
    version: str


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int


class Error(Struct):
    error: ErrorDetail
