#!/usr/bin/env python3
"""Check a running `kgen serve` with the official clients, which validate each response and event strictly.

    pip install openai anthropic
    kgen serve hf:HuggingFaceTB/SmolLM2-135M-Instruct --parallel 8 --api-key secret &
    clients.py http://127.0.0.1:8080 secret
"""

# The clients are not among the linters' packages.
# mypy: disable-error-code="import-not-found, misc"

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import anthropic
import openai
import pydantic

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER: Any = [{"role": "user", "content": "What is the weather in Paris?"}]
PLACE: Any = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
}
FUNCTION: Any = {"name": "weather", "description": "The weather in a city", "parameters": PLACE}


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia"]
    millions: int = pydantic.Field(ge=0, le=50)


def chat(client: openai.OpenAI) -> None:
    common: Any = {"model": client.models.list().data[0].id, "temperature": 0, "max_completion_tokens": 60}
    whole = client.chat.completions.create(messages=QUESTION, logprobs=True, top_logprobs=2, **common)
    text = whole.choices[0].message.content
    assert "Paris" in text
    assert "".join(entry.token for entry in whole.choices[0].logprobs.content) == text
    with client.chat.completions.stream(messages=QUESTION, stream_options={"include_usage": True}, **common) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == text
    assert streamed.usage and streamed.usage.total_tokens == whole.usage.total_tokens

    parsed = client.chat.completions.parse(messages=QUESTION, response_format=Capital, **common)
    assert isinstance(parsed.choices[0].message.parsed, Capital)
    loose = client.chat.completions.create(messages=QUESTION, response_format={"type": "json_object"}, **common)
    assert loose.choices[0].finish_reason == "length" or isinstance(json.loads(loose.choices[0].message.content), dict)

    assert client.models.retrieve(common["model"]).id == common["model"]
    several = client.chat.completions.create(messages=QUESTION, n=2, **common)
    assert [choice.message.content for choice in several.choices] == [text, text]

    common["tools"] = [{"type": "function", "function": FUNCTION}]
    forced: Any = {"messages": WEATHER, "tool_choice": "required", "parallel_tool_calls": False, **common}
    message = client.chat.completions.create(**forced).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments).keys() == {"city", "unit"}
    with client.chat.completions.stream(**forced) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls"
    assert [it.function.arguments for it in choice.message.tool_calls or []] == [call.function.arguments]
    history = [*WEATHER, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert client.chat.completions.create(messages=history, **common).usage.prompt_tokens_details.cached_tokens > 0
    print("chat:", text, parsed.choices[0].message.parsed, call.function.arguments)


def completions(client: openai.OpenAI) -> None:
    common: Any = {"model": "any", "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 20, "stop": "7"}
    text = client.completions.create(**common).choices[0].text
    assert text == " 4, 5, 6, "
    # The client's types lack two nulls that the API has: a chunk's finish reason, and an echo's first logprob.
    lax = openai.OpenAI(base_url=client.base_url, api_key=client.api_key, max_retries=0)
    assert "".join(chunk.choices[0].text for chunk in lax.completions.create(stream=True, **common)) == text
    assert lax.completions.create(echo=True, logprobs=1, **common).choices[0].logprobs.token_logprobs[0] is None
    both = client.completions.create(**common | {"prompt": ["1, 2, 3,", "2, 3, 4,"], "logprobs": 2})
    assert [choice.text for choice in both.choices] == [text, " 5, 6, "]
    assert client.completions.create(echo=True, **common).choices[0].text == common["prompt"] + text
    context: Any = client.models.list().data[0].to_dict()["max_model_len"]
    try:
        client.completions.create(model="any", prompt=[1] * (context + 1))
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded"
    else:
        raise AssertionError("a prompt beyond the context was taken")
    print("completions:", text)


def responses(client: openai.OpenAI) -> None:
    common: Any = {"model": "any", "temperature": 0, "max_output_tokens": 60}
    text = client.responses.create(input=QUESTION, **common).output_text
    assert "Paris" in text
    with client.responses.stream(input=QUESTION, **common) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == text
        assert stream.get_final_response().output_text == text
    assert isinstance(client.responses.parse(input=QUESTION, text_format=Capital, **common).output_parsed, Capital)

    common["tools"] = [{"type": "function", **FUNCTION}]
    forced: Any = {"input": WEATHER, "tool_choice": {"type": "function", "name": "weather"}, **common}
    (call,) = client.responses.create(**forced).output
    with client.responses.stream(**forced) as stream:
        (streamed,) = stream.get_final_response().output
    assert streamed.type == "function_call" and streamed.arguments == call.arguments
    history = [*WEATHER, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    assert client.responses.create(input=history, **common).output

    group = {"type": "namespace", "name": "sky", "description": "The sky", "tools": common["tools"]}
    custom = {"type": "custom", "name": "note", "description": "Notes one word"}
    for tool, kind in ((group, "function_call"), (custom, "custom_tool_call")):
        forced = common | {"input": WEATHER, "tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
        *_, last = client.responses.create(stream=True, **forced)
        (item,) = last.response.output
        assert item.type == kind and item.namespace == ("sky" if tool is group else None)
    print("responses:", text, call.arguments)


def messages(client: anthropic.Anthropic) -> None:
    common: Any = {"model": "any", "extra_body": {"temperature": 0}, "max_tokens": 60}
    whole = client.messages.create(messages=QUESTION, **common)
    text = whole.content[0].text
    assert "Paris" in text
    count = client.messages.count_tokens(model="any", messages=QUESTION).input_tokens
    assert count == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    (model,) = client.models.list()
    assert client.models.retrieve(model.id) == model
    with client.messages.stream(messages=QUESTION, **common) as stream:
        assert "".join(stream.text_stream) == text
        assert stream.get_final_message().stop_reason == "end_turn"

    common["tools"] = [{"name": "weather", "input_schema": PLACE}]
    forced: Any = {"messages": WEATHER, "tool_choice": {"type": "tool", "name": "weather"}, **common}
    reply = client.messages.create(**forced)
    (call,) = reply.content
    assert reply.stop_reason == "tool_use" and call.input.keys() == {"city", "unit"}
    with client.messages.stream(**forced) as stream:
        (streamed,) = stream.get_final_message().content
    assert streamed.type == "tool_use" and streamed.input == call.input
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    history = [*WEATHER, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert client.messages.create(messages=history, **common).usage.cache_read_input_tokens > 0
    print("messages:", text, call.input)


def company(client: openai.OpenAI) -> None:
    """Eight at once, cold and warm, and then each alone. The server must not have seen them."""

    def ask(topic: str) -> tuple[str, int]:
        content: Any = f"{topic}. " + "Please write plainly, for a curious child. " * 6 + f"Tell me about {topic}."
        reply = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=24
        )
        assert reply.usage and reply.usage.prompt_tokens_details
        return reply.choices[0].message.content or "", reply.usage.prompt_tokens_details.cached_tokens or 0

    topics = ["tides", "bees", "glass", "comets", "bread", "chess", "rust", "rain"]
    with ThreadPoolExecutor(len(topics)) as pool:
        cold, warm = list(pool.map(ask, topics)), list(pool.map(ask, topics))
    alone = list(map(ask, topics))
    assert not any(cached for _, cached in cold) and all(cached for _, cached in warm)
    assert [text for text, _ in cold] == [text for text, _ in warm] == [text for text, _ in alone]
    print("eight at once, cold and warm, equal each alone")


def main() -> None:
    url, key = sys.argv[1:]
    options: Any = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    client = openai.OpenAI(base_url=f"{url}/v1", **options)
    for check in (chat, completions, responses, company):
        check(client)
    messages(anthropic.Anthropic(base_url=url, **options))


if __name__ == "__main__":
    main()
