"""Conversations, from the OpenAI and ShareGPT spellings to the text of the model's chat template."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

from rayquant.calibration import fields
from rayquant.errors import RayquantError, first_line

Message = dict[str, Any]

_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEMPLATE_DATE = datetime(2025, 1, 1)


def standard_messages(stored: Any, system: Any, place: str) -> list[Message]:
    """`system` is the prompt that ShareGPT data may keep in a field of its own."""
    if not isinstance(stored, list):
        raise RayquantError(f"{place} has messages that are not a list.")
    messages = [_message(item, f"{place} message {number},") for number, item in enumerate(stored, start=1)]
    if messages and isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def rendered(messages: list[Message], tools: Any, tokenizer: Any, place: str) -> str:
    if not tokenizer.chat_template:
        raise RayquantError(f"{place} has chat messages, and the model has no chat template; give text instead.")
    try:
        template = _without_clock(tokenizer.get_chat_template(tools=tools))
        text: str = tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False)
    # A template is a program, which may raise anything.
    except Exception as error:
        raise RayquantError(f"{place} is refused by the model's chat template ({first_line(error)}).") from None
    return text


@cache
def _without_clock(template: str) -> str:
    """Some templates write today's date, and a job that resumes tomorrow must find the same rows."""
    return _CLOCK_CALL.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)


def _message(stored: Any, place: str) -> Message:
    # A table gives every message all the keys of any, and templates test whether a key is there.
    message = {key: value for key, value in stored.items() if value is not None} if isinstance(stored, Mapping) else {}
    role, content = _popped(message, _ROLE_KEYS), _popped(message, _CONTENT_KEYS)
    calls = message.pop("tool_calls", None)
    if not isinstance(role, str) or (content is None and not calls):
        raise RayquantError(f"{place} is not an object with a role and content, or with from and value.")
    if calls:
        message["tool_calls"] = list(map(_tool_call, calls)) if isinstance(calls, list) else calls
    role = fields.folded(role)
    return {"role": _ROLES.get(role, role), "content": _text("" if content is None else content, place), **message}


def _popped(message: Message, keys: tuple[str, ...]) -> Any:
    spellings = list(fields.matching(message, keys).values())
    return message.pop(spellings[0]) if spellings else None


def _text(content: Any, place: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise RayquantError(f"{place} has content that is not text.")
    return "\n".join(map(str, texts))


def _tool_call(call: Any) -> Any:
    """OpenAI stores a call's arguments as JSON text, which templates would quote a second time."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
