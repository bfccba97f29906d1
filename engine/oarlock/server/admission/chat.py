"""From a chat's messages to the text that the model sees."""

import os
from pathlib import Path
from typing import Any

import jinja2
from msgspec import Struct

from oarlock.config.errors import StartError
from oarlock.config.server import ServerConfig
from oarlock.server.admission.bodies import (
    ChatBody,
    EmbedsPart,
    ImagePart,
    Message,
    Part,
    RefusalPart,
    TextPart,
)
from oarlock.server.admission.decoding import check_count, check_structure
from oarlock.server.errors import BadRequest
from oarlock.server.limits import MAX_MESSAGE_PARTS
from oarlock.server.media.prompt import EMBEDS_MARKER
from oarlock.server.parsers.tools import ToolFields, template_tool_calls, template_tools
from oarlock.server.text.template import Conversation, compile_template
from oarlock.server.text.work import TextWork


class RenderedChat(Struct):
    text: str = ""
    embeds: list[str] = []
    image_urls: list[str] = []


class ChatRenderer:
    def __init__(self, text: TextWork, config: ServerConfig, takes_images: bool) -> None:
        self._text = text
        self._config = config
        self._takes_images = takes_images
        self.templates = text.tokenizer.source.chat_templates
        if config.chat_template:
            self.templates = {"default": _read_template(config.chat_template)}

    async def render(self, body: ChatBody, tool_fields: ToolFields) -> RenderedChat:
        if body.continue_final_message and body.add_generation_prompt:
            raise BadRequest(
                "`continue_final_message` needs `add_generation_prompt` to be false.", "add_generation_prompt"
            )
        _check_size(body.messages)
        tools = template_tools(tool_fields)
        clients_template = body.chat_template or body.chat_template_kwargs.get("chat_template")
        template = self._choose_template(clients_template, bool(tools))
        variables = self._text.tokenizer.source.special_tokens | self._config.default_chat_template_kwargs
        if body.reasoning_effort:
            variables["reasoning_effort"] = body.reasoning_effort
            variables["enable_thinking"] = body.reasoning_effort != "none"
        variables = {"tools": None, "documents": None} | variables | body.chat_template_kwargs
        given = {"tools": tools, "documents": body.documents}
        variables |= {name: value for name, value in given.items() if value is not None}
        variables["add_generation_prompt"] = body.add_generation_prompt

        chat = RenderedChat()
        knows_developer = "developer" in template
        messages = [self._plain_message(message, chat, knows_developer) for message in body.messages]
        only_switches = all(isinstance(value, bool) for value in body.chat_template_kwargs.values())
        chat.text = await self._text.render(
            Conversation(template, messages, variables, body.continue_final_message),
            steered_by_client=bool(clients_template) or not only_switches,
        )
        return chat

    def _choose_template(self, clients_template: object, has_tools: bool) -> str:
        if clients_template:
            if not self._config.trust_request_chat_template:
                raise BadRequest(
                    "A `chat_template` in a request needs --trust-request-chat-template.", "chat_template"
                )
            return str(clients_template)
        template = (self.templates.get("tool_use") if has_tools else None) or self.templates.get("default")
        if not template:
            raise BadRequest(
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template.",
                "messages",
            )
        return template

    def _plain_message(self, message: Message, chat: RenderedChat, knows_developer: bool) -> dict[str, Any]:
        if message.content is None and message.role not in ("assistant", "tool"):
            raise BadRequest("Only an assistant's or a tool's message may have no `content`.", "messages")
        content = message.content or ""
        reasoning = message.reasoning or message.reasoning_content
        fields = {
            "role": "system" if message.role == "developer" and not knows_developer else message.role,
            "content": content if isinstance(content, str) else self._plain_parts(content, chat),
            "name": message.name,
            "tool_calls": template_tool_calls(message.tool_calls, "messages") if message.tool_calls else None,
            "tool_call_id": message.tool_call_id,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _plain_parts(self, parts: list[Part], chat: RenderedChat) -> str | list[dict[str, str]]:
        plain = []
        for part in parts:
            match part:
                case ImagePart(url):
                    if not self._takes_images:
                        raise BadRequest("This model does not take images.", "messages")
                    chat.image_urls.append(url if isinstance(url, str) else url.url)
                    plain.append({"type": "image"})
                case EmbedsPart(data):
                    chat.embeds.append(data)
                    plain.append({"type": "text", "text": EMBEDS_MARKER})
                case TextPart(text) | RefusalPart(text) | str(text):
                    plain.append({"type": "text", "text": text})
        # Only the templates of vision models know lists of parts.
        return plain if self._takes_images else "\n".join(part["text"] for part in plain)


def _check_size(messages: list[Message]) -> None:
    calls = [call for message in messages for call in message.tool_calls or ()]
    num_parts = sum(len(message.content) for message in messages if isinstance(message.content, list))
    check_count(num_parts + len(calls), MAX_MESSAGE_PARTS, "content parts and tool calls")
    # A call's arguments are JSON inside a string, which the check of the body did not look into.
    arguments = [
        call["function"].get("arguments") for call in calls if isinstance(call.get("function"), dict)
    ]
    check_structure(",".join(text for text in arguments if isinstance(text, str)).encode())


def _read_template(flag: str) -> str:
    if "{" not in flag and not os.path.isfile(flag):
        raise StartError(f"--chat-template {flag} is neither a file nor a Jinja template.")
    try:
        template = Path(flag).read_text(encoding="utf-8-sig") if os.path.isfile(flag) else flag
        compile_template(template)
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise StartError(f"--chat-template cannot be used: {error}") from None
    return template
