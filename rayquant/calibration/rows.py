"""Rows of token ids, taken from several sources in proportion to their weights."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import NamedTuple

from rayquant.calibration.sampling import Sampling
from rayquant.calibration.source_rows import DEFAULT_TEXT_LENGTH, SourceRows
from rayquant.calibration.sources import DataSource
from rayquant.calibration.vocabulary import Row, Vocabulary
from rayquant.errors import RayquantError

__all__ = ["Row", "Rows", "Sampling", "Vocabulary", "digest", "read_rows"]


class Rows(NamedTuple):
    calibration: list[Row]
    checks: list[Row]


def read_rows(
    sources: Sequence[DataSource],
    vocabulary: Vocabulary,
    sampling: Sampling,
    spare: int = 0,
    notify: Callable[[str], None] | None = None,
) -> Rows:
    """The rows that `sampling` asks for, or all if there are fewer, and up to `spare` others.

    `notify` gets a sentence for each of several sources that runs out before it has given its share.
    """
    # A seq_len that is too long fails here, before any data is fetched.
    vocabulary.row_length(sampling.seq_len, DEFAULT_TEXT_LENGTH)
    total_weight, feeds = sum(source.weight for source in sources), []
    for number, source in enumerate(sources):
        random = Random(f"{sampling.seed}/{number}") if sampling.shuffle else None
        rows = SourceRows(source, vocabulary, sampling, source.weight / total_weight, spare, random)
        feeds.append(_Feed(source, iter(rows)))
    mixed, calibration, spent = _mixed(feeds, sampling), [], 0
    while spent < sampling.budget and (row := next(mixed, None)) is not None:
        calibration.append(row)
        spent += sampling.cost(len(row))
    for feed in feeds:
        if notify and feed.has_run_out and len(feeds) > 1:
            unit = "tokens" if sampling.tokens else "rows"
            notify(f"{feed.source} ran out of {unit} at {feed.spent:,}, before it had given its share.")
    return Rows(calibration, list(islice(mixed, spare)))


def digest(rows: Sequence[Row]) -> str:
    return hashlib.sha256(b"".join(len(row).to_bytes(8, "little") + row.tobytes() for row in rows)).hexdigest()


@dataclass
class _Feed:
    source: DataSource
    rows: Iterator[Row]
    spent: int = 0
    has_run_out: bool = False


def _mixed(feeds: list[_Feed], sampling: Sampling) -> Iterator[Row]:
    """Each row comes from the source furthest behind its share (Sainte-Laguë), so every prefix is in proportion."""
    while remaining := [feed for feed in feeds if not feed.has_run_out]:
        feed = min(remaining, key=lambda feed: (feed.spent + 0.5) / feed.source.weight)
        if (row := next(feed.rows, None)) is not None:
            feed.spent += sampling.cost(len(row))
            yield row
        elif feed.spent:
            feed.has_run_out = True
        else:
            raise RayquantError(f"{feed.source} holds no tokens.")
