"""Reading a checkpoint's JSON, within limits that keep a wrong file from taking all memory or the stack."""

import json
from typing import Any

from rayquant.errors import RayquantError, first_line
from rayquant.storage import Folder

MAX_JSON_BYTES = 100_000_000  # safetensors' own limit for a header
_MAX_VALUES = 5_000_000
_MAX_DEPTH = 64


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    info = folder.info(name)
    if not info.is_file:
        raise RayquantError(f"{folder / name} is missing.")
    if info.size > MAX_JSON_BYTES:
        raise RayquantError(f"{folder / name} is larger than the limit of {MAX_JSON_BYTES // 10**6} MB.")
    content = folder.read(name)
    try:
        return parse_json(content.decode(json.detect_encoding(content)))
    except ValueError as error:
        raise RayquantError(f"{folder / name} is not valid JSON ({first_line(error)}).") from None


def parse_json(text: str) -> dict[str, Any]:
    """Raises `ValueError` for anything but an object within the limits."""
    if text.count(",") > _MAX_VALUES:
        raise ValueError(f"it holds more than {_MAX_VALUES:,} values")
    try:
        content = json.loads(text)
        is_too_deep = _depth(content) > _MAX_DEPTH
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if not isinstance(content, dict):
        raise ValueError("it does not hold an object")
    return content


def encode_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _depth(content: Any) -> int:
    depth = 0
    level = [content]
    while level := [value for value in level if type(value) in (dict, list)]:
        depth += 1
        level = [child for value in level for child in (value.values() if type(value) is dict else value)]
    return depth
