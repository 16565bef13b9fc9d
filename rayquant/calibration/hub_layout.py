"""Which of a hub repository's files make up a subset and a split."""

import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from rayquant.calibration.file_kinds import FORMATS, FileKind, is_data_file
from rayquant.calibration.sources import DataSource
from rayquant.errors import RayquantError

_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_MOST_CHOICES_SHOWN = 20


class _SplitFiles(BaseModel):
    split: str
    path: str | list[str]


class _Subset(BaseModel):
    """An entry of `configs` in a data set's card."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str] | list[_SplitFiles] | None = None


def chosen_files(source: DataSource, path: str, names: list[str], configs: Any) -> list[str]:
    """`path` is what the location has after the repository's name, and `configs` is from the card."""
    if path and source.subset:
        raise RayquantError(f"{source} names both a path and a subset; give one of them.")
    if path in names and not source.split:
        return [path]
    data = [name for name in names if is_data_file(name)]
    if configs and not path:
        splits = _declared_splits(_subset(source, configs), data)
    else:
        folder = path or (source.subset if source.subset != "default" else None)
        splits = _named_splits(_under(folder or "", data))
    if not any(splits.values()):
        raise RayquantError(f"{source} has no data files ({', '.join(FORMATS)}).")
    training = [name for name in sorted(splits, key=lambda name: name != "train") if name.startswith("train")]
    split = _choice(source, "split", source.split, splits, training)
    if not splits[split]:
        raise RayquantError(f"{source} has no data files in the split {split!r}.")
    return splits[split]


def _choice(source: DataSource, what: str, asked: str | None, options: Collection[str], defaults: list[str]) -> str:
    chosen = asked or next(iter(options if len(options) == 1 else defaults), None)
    if chosen is not None and chosen in options:
        return chosen
    listed = ", ".join(list(options)[:_MOST_CHOICES_SHOWN]) + (", ..." if len(options) > _MOST_CHOICES_SHOWN else "")
    if asked:
        raise RayquantError(f"{source.location} has no {what} {asked!r}, only {listed}.")
    raise RayquantError(f"{source.location} needs ',{what}=' after its name, with one of {listed}.")


def _subset(source: DataSource, configs: Any) -> _Subset:
    try:
        subsets = {subset.config_name: subset for subset in TypeAdapter(list[_Subset]).validate_python(configs)}
    except ValidationError:
        raise RayquantError(
            f"The card of {source.location} does not list its files validly; add a file's or folder's path to the name."
        ) from None
    defaults = [name for name, subset in subsets.items() if subset.default or name == "default"]
    return subsets[_choice(source, "subset", source.subset, subsets, defaults)]


def _declared_splits(subset: _Subset, names: list[str]) -> dict[str, list[str]]:
    if not subset.data_files:
        return _named_splits(_under(subset.data_dir, names))
    splits: dict[str, list[str]] = {}
    for entry in _listed(subset.data_files):
        split, patterns = ("train", entry) if isinstance(entry, str) else (entry.split, entry.path)
        for pattern in _listed(patterns):
            splits.setdefault(split, []).extend(_under(posixpath.join(subset.data_dir, pattern), names))
    return splits


def _named_splits(names: list[str]) -> dict[str, list[str]]:
    """Without a card, by the hub's conventions for names. Text beside tables is taken for documentation."""
    splits: dict[str, list[str]] = {}
    names = [name for name in names if FileKind.of(name).format != "text"] or names
    for name in names:
        words = set(re.findall("[a-z]+", name.lower()))
        by_word = [split for split, spellings in _SPLIT_WORDS.items() if words.intersection(spellings)]
        shard = _SHARD.search(name)
        if split := shard[1] if shard and (not by_word or name.startswith("data/")) else next(iter(by_word), None):
            splits.setdefault(split, []).append(name)
    return splits or {"train": names}


def _under(pattern: str, names: list[str]) -> list[str]:
    """The names that a glob pattern matches, or that lie in the folder that it names."""
    pattern = posixpath.normpath(pattern)

    def matches(name: str) -> bool:
        # fnmatch lets every * cross folders, which only ** should.
        if "**" in pattern:
            return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.replace("**/", ""))
        return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)

    return [name for name in names if pattern == "." or name.startswith(pattern + "/") or matches(name)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
