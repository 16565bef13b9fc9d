"""A conversation as the text of the model's chat template."""

import json
import re
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from rayquant.calibration.chat import CALL_PART, WRITTEN_CALL, Chat, Message, UnusableChat, texts_of, type_of
from rayquant.calibration.chat_variants import first_release_variant, functions_of, variants
from rayquant.errors import first_line

_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEMPLATE_DATE = datetime(2025, 1, 1)


class Rendered(NamedTuple):
    text: str
    dropped_calls: int
    """The tool calls that the template leaves out."""


class _Flaws(NamedTuple):
    """What shows that a template expects other types than it was given. The worst come first."""

    printed_parts: int
    dropped_calls: int
    lost_texts: int
    garbled_arguments: int


def rendered(chat: Chat, tokenizer: Any, as_first_release: bool = False) -> Rendered:
    """As the tokenizer renders the stored messages, unless that fails, or loses what another variant keeps."""
    best: tuple[_Flaws, str] | None = None
    refusals = []
    for messages in [first_release_variant(chat.messages)] if as_first_release else variants(chat.messages):
        try:
            text = _apply(messages, chat.tools, tokenizer)
        except UnusableChat as refusal:
            refusals.append(refusal)
            continue
        flaws = _flaws(chat, messages, text, tokenizer)
        if best is None or flaws < best[0]:
            best = flaws, text
        if not any(flaws):
            break
    if best is None:
        raise refusals[0]
    return Rendered(best[1], best[0].dropped_calls)


def _apply(messages: list[Message], tools: Any, tokenizer: Any) -> str:
    try:
        template = _without_clock(tokenizer.get_chat_template(tools=tools))
        text: str = tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False)
    # A template is a program, which may raise anything.
    except Exception as error:
        raise UnusableChat(f"is refused by the model's chat template ({first_line(error)})") from None
    return text


@cache
def _without_clock(template: str) -> str:
    """Some templates write today's date, and a job that resumes tomorrow must find the same rows."""
    return _CLOCK_CALL.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)


def _flaws(chat: Chat, messages: list[Message], text: str, tokenizer: Any) -> _Flaws:
    contents = [message.get("content") for message in messages]
    arguments = [function.get("arguments") for message in messages for function in functions_of(message)]
    return _Flaws(
        printed_parts=sum(isinstance(content, list) and repr(content) in text for content in contents),
        dropped_calls=_dropped_calls(messages, chat.tools, text, tokenizer),
        lost_texts=_lost_texts(chat, text),
        garbled_arguments=sum(isinstance(one, str) and not _is_written_once(one, text) for one in arguments),
    )


def _lost_texts(chat: Chat, text: str) -> int:
    """Templates cut plain content on purpose, such as old reasoning, so it counts only if all of it is missing."""
    contents = [message.get("content") for message in chat.messages if message["role"] != WRITTEN_CALL]
    in_parts = texts_of([content for content in contents if isinstance(content, list)])
    plain = [content.strip() for content in contents if isinstance(content, str) and content.strip()]
    is_plain_lost = bool(plain) and not any(content in text for content in plain)
    return sum(part.strip() not in text for part in in_parts) + is_plain_lost


def _is_written_once(arguments: str, text: str) -> bool:
    """A template that expects an object would quote JSON text a second time."""
    return arguments in text and json.dumps(arguments, ensure_ascii=False) not in text


def _dropped_calls(messages: list[Message], tools: Any, text: str, tokenizer: Any) -> int:
    """A turn's calls are dropped if the text is the same without them."""
    dropped = 0
    for place, message in enumerate(messages):
        bare = {key: value for key, value in message.items() if key != "tool_calls"}
        calls = len(functions_of(message))
        if isinstance(parts := message.get("content"), list):
            bare["content"] = [part for part in parts if type_of(part) != CALL_PART]
            calls += len(parts) - len(bare["content"])
        if calls and _gives(text, [*messages[:place], bare, *messages[place + 1 :]], tools, tokenizer):
            dropped += calls
    return dropped


def _gives(text: str, messages: list[Message], tools: Any, tokenizer: Any) -> bool:
    try:
        return _apply(messages, tools, tokenizer) == text
    except UnusableChat:
        return False
