"""OpenAI's own client, on a real model."""

import asyncio
from typing import Literal

import openai
import pydantic
import pytest

from support.api import SMOLLM, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the SDK says of /v1/completions

QUESTION = {"model": SMOLLM, "messages": user("What is the capital of France?"), "temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture
def options(smollm):
    return {
        "base_url": f"{smollm.server.url}/v1",
        "api_key": "unused",
        "max_retries": 0,
        "_strict_response_validation": True,
    }


@pytest.fixture
def client(options):
    with openai.OpenAI(**options) as client:
        yield client


def test_a_chat_is_answered_whole_streamed_and_async(client, options):
    async def stream():
        async with (
            openai.AsyncOpenAI(**options) as client,
            client.chat.completions.stream(**QUESTION) as events,
        ):
            return (await events.get_final_completion()).choices[0]

    whole = client.chat.completions.create(**QUESTION, logprobs=True, top_logprobs=2).choices[0]
    assert ("Paris" in whole.message.content, whole.finish_reason) == (True, "stop")
    assert asyncio.run(stream()).message.content == whole.message.content


def test_no_part_of_a_stop_string_is_streamed(client, options):
    request = {"model": SMOLLM, "prompt": "A river is", "temperature": 0, "max_tokens": 12}
    tokens = client.completions.create(**request, logprobs=0).choices[0].logprobs.tokens
    text, stop = "".join(tokens), "".join(tokens[5:8])[1:]
    # The SDK's strict types allow no null `finish_reason` in a completion's stream, though OpenAI sends it.
    with openai.OpenAI(**options | {"_strict_response_validation": False}) as client:
        for stop_string, expected in ((stop, text[: text.index(stop)]), ("".join(tokens[-2:]) + "🦉", text)):
            chunks = client.completions.create(**request, stop=stop_string, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_an_answer_is_parsed_and_a_tool_is_called(client):
    assert client.chat.completions.parse(**QUESTION, response_format=Capital).choices[0].message.parsed.city
    tools = [openai.pydantic_function_tool(Capital)]
    answer = client.chat.completions.parse(
        **QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    [call] = answer.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_errors_become_the_sdks_exceptions(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOLLM).id]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as error:
        client.completions.create(model=SMOLLM, prompt="river " * 3000)
    assert error.value.param == "prompt"
