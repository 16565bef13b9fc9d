"""Rows that hold a request and its answer in fields of their own: Alpaca's, and a prompt with its completion."""

from collections.abc import Mapping
from typing import Any

from rayquant.calibration import fields
from rayquant.calibration.chat import Chat, Message, UnusableChat, chat_of, from_json


def exchange_of(row: Mapping[str, Any]) -> str | Chat:
    """`row` has its fields under their standard names."""
    request = _first(row, fields.REQUESTS)
    answer = _first(row, fields.ANSWERS)
    if _is_chat(request):
        reply = from_json(answer) if _is_chat(answer) else _turn("assistant", answer)
        return chat_of(from_json(request) + reply, row)
    context = _first(row, fields.CONTEXTS)
    if row.keys() >= {"prompt", "completion"} and not (context or row.get(fields.SYSTEM)):
        return _continued(_text(request), _text(answer))

    question = "\n\n".join(filter(None, [_text(request), _text(context)]))
    messages = [*_history(row.get(fields.HISTORY)), *_turn("user", question), *_turn("assistant", answer)]
    return chat_of(messages, row)._replace(may_be_text=True)


def _first(row: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def _is_chat(value: Any) -> bool:
    messages = from_json(value)
    if not isinstance(messages, list) or not messages:
        return False
    return all(isinstance(message, Mapping) and fields.matching(message, fields.ROLES) for message in messages)


def _continued(prompt: str, completion: str) -> str:
    """A completion goes on from its prompt, as trainers read them, with no template."""
    needs_break = prompt[-1:].strip() and completion[:1].strip()
    return f"{prompt}\n{completion}" if needs_break else prompt + completion


def _history(stored: Any) -> list[Message]:
    """LLaMA-Factory keeps earlier turns as pairs of a request and its answer."""
    pairs = from_json(stored) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UnusableChat("has a history that is not a list of pairs")
    return [message for request, answer in pairs for message in (*_turn("user", request), *_turn("assistant", answer))]


def _turn(role: str, content: Any) -> list[Message]:
    text = _text(content)
    return [{"role": role, "content": text}] if text.strip() else []


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float | None):
        raise UnusableChat(f"has a value of the type {type(value).__name__} as its request or answer")
    return "" if value is None else str(value)
