"""From what a caller gives `generate` and `chat` to orders."""

from collections.abc import Mapping
from typing import Any

from oarlock.llm.params import plain
from oarlock.server.admission.admission import Admission
from oarlock.server.admission.bodies import ChatBody, CompletionBody
from oarlock.server.admission.decoding import read_body
from oarlock.server.admission.order import Order
from oarlock.server.errors import BadRequest
from oarlock.server.media.prompt import embeds_payload, image_url
from oarlock.server.parsers.tools import ToolFields

PromptType = str | list[int] | Mapping[str, Any]
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "prompt_embeds", "multi_modal_data", "cache_salt"}


async def completion_order(admission: Admission, prompt: PromptType, fields: dict[str, Any]) -> Order:
    if isinstance(prompt, bytes | bytearray):  # it would pass for its base64
        raise BadRequest("A prompt cannot be of type bytes.", "prompt")
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    given = {key: value for key, value in prompt.items() if value is not None}
    media = given.get("multi_modal_data", {})
    if not isinstance(media, Mapping):
        raise BadRequest('`multi_modal_data` must be a dict, such as {"image": ...}.', "prompt")
    if unknown := [*(given.keys() - _PROMPT_KEYS), *(media.keys() - {"image"})]:
        raise BadRequest(f"`{unknown[0]}` in a prompt is not implemented.", "prompt")
    images = media.get("image", [])
    image_urls = [image_url(image) for image in (images if isinstance(images, list) else [images])]
    if "prompt_embeds" in given:
        if image_urls:
            raise BadRequest("`prompt_embeds` has no place for the images of `multi_modal_data`.", "prompt")
        own: dict[str, Any] = {"prompt_embeds": embeds_payload(given["prompt_embeds"])}
    else:
        own = {"prompt": given.get("prompt_token_ids", given.get("prompt"))}
    own = plain(own | {"cache_salt": given.get("cache_salt")})
    body = read_body(fields | own | {"max_tokens": None}, CompletionBody)
    order = await admission.completion(body, fields["max_tokens"], image_urls)
    if len(order.prompts) > 1:
        raise BadRequest("A prompt must be one text or one list of token ids.", "prompt")
    return order


async def chat_order(admission: Admission, messages: list[Any], fields: dict[str, Any]) -> Order:
    own = plain({"messages": [_with_plain_parts(message) for message in messages]})
    logprobs = {"logprobs": fields["logprobs"] is not None, "top_logprobs": fields["logprobs"]}
    body = read_body(fields | own | logprobs | {"max_tokens": None}, ChatBody)
    tools = read_body(
        {"tools": fields["tools"] or None, "tool_choice": "none"}, ToolFields
    )  # raw text goes back
    order, _ = await admission.chat(body, tools, fields["max_tokens"])
    return order


def _with_plain_parts(message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return message
    return message | {"content": list(map(_plain_part, message["content"]))}


def _plain_part(part: Any) -> Any:
    match part:
        case {"image_pil": image}:
            return {"type": "image_url", "image_url": image_url(image)}
        case {"type": "prompt_embeds", "data": data} if not isinstance(data, str):
            return {"type": "prompt_embeds", "data": embeds_payload(data)}
    return part
