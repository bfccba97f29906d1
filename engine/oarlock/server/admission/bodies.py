"""What clients may send. These types check each value alone, and are the source of the OpenAPI page."""

# ruff: noqa: RUF012 (msgspec copies empty defaults, but ruff does not see that these are structs)

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from oarlock.server import limits
from oarlock.server.grammar.constraint import ConstraintFields

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
CountOrAll = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Finite = Annotated[float, Meta(ge=-1e308, le=1e308)]
StopString = Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_CHARS)]
BadWord = Annotated[str, Meta(min_length=1, max_length=limits.MAX_BAD_WORD_CHARS)]

# Fields of vLLM or OpenAI that would change the answer. Each is refused unless it is false or empty.
NOT_IMPLEMENTED = (
    "audio",
    "ec_transfer_params",
    "function_call",
    "functions",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "repetition_detection",
    "return_token_offsets",
    "structural_tag",
    "suffix",
    "thinking_token_budget",
    "use_beam_search",
    "vllm_xargs",
    "watermarking",
    "web_search_options",
)


class StreamOptions(Struct, frozen=True, kw_only=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ModelBody(Struct, kw_only=True):
    model: str | None = None


class GenerationBody(ConstraintFields, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] = 1
    best_of: Count | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Int64 | None = None

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: CountOrAll | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[Int64, Finite], Meta(max_length=limits.MAX_LOGIT_BIASES)] = {}
    allowed_token_ids: Annotated[list[Int64], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[BadWord], Meta(max_length=limits.MAX_BAD_WORDS)] = []

    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[Int64], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: Annotated[str, Meta(min_length=1, max_length=128)] | None = None
    priority: Int64 = 0

    echo: bool = False
    prompt_logprobs: CountOrAll | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    request_id: Annotated[str, Meta(max_length=limits.MAX_REQUEST_ID_CHARS)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[Int64]] | None = None
    prompt_embeds: str | list[str] = []
    logprobs: CountOrAll | bool | None = None
    add_special_tokens: bool = True


class TextPart(Struct, frozen=True, tag="text"):
    text: str


class InputTextPart(TextPart, frozen=True, tag="input_text"):
    pass


class OutputTextPart(TextPart, frozen=True, tag="output_text"):
    pass


class RefusalPart(Struct, frozen=True, tag="refusal"):
    refusal: str


class ImageUrl(Struct, frozen=True):
    url: str


class ImagePart(Struct, frozen=True, tag="image_url"):
    image_url: ImageUrl | str


class EmbedsPart(Struct, frozen=True, tag="prompt_embeds"):
    data: str


Part = str | TextPart | InputTextPart | OutputTextPart | RefusalPart | ImagePart | EmbedsPart


class Message(Struct, frozen=True, kw_only=True):
    role: Annotated[str, Meta(min_length=1, max_length=64)]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: CountOrAll = 0

    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Annotated[dict[str, Any], Meta(max_length=limits.MAX_TEMPLATE_VARIABLES)] = {}
    documents: list[dict[str, str]] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    include_reasoning: bool = True
    return_prompt_text: bool = False

    @property
    def answer_role(self) -> str:
        return "assistant" if self.add_generation_prompt else self.messages[-1].role

    @property
    def echoed_text(self) -> str:
        last = self.messages[-1]
        if not self.echo or last.role != self.answer_role:
            return ""
        parts = [last.content] if isinstance(last.content, str) else last.content or []
        texts = [part.text if isinstance(part, TextPart) else part for part in parts]
        return "\n".join(text for text in texts if isinstance(text, str))


class TokenizeBody(ModelBody, kw_only=True):
    """With `messages`, the fields of a chat that shape its prompt apply too."""

    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(ModelBody, kw_only=True):
    tokens: list[Int64]
