"""The rows that a job calibrates on and checks itself with: from the user's data, or sampled from the model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rayquant.actors import sampling_task
from rayquant.calibration.rows import Row, Rows, Sampling, digest, read_rows
from rayquant.events import Stage
from rayquant.methods.registry import method_of
from rayquant.pipeline.dispatch import Dispatcher
from rayquant.pipeline.model_facts import ModelFacts, vocabulary_of
from rayquant.pipeline.source import Source
from rayquant.pipeline.work_directory import WorkDirectory
from rayquant.settings import Settings

CHECK_ROWS, CHECK_LENGTH = 4, 256
_SAMPLED_ROWS, _SAMPLED_LENGTH = 32, 512
_SAMPLING_BATCH_TOKENS = 20_000
# Rows that add to the user's are short, since many short ones are more varied and quicker to sample.
_ADDED_LENGTH, _OPENING_SHARE, _MOST_ADDED_TOKENS = 128, 4, 32768


class Draw(NamedTuple):
    """A row for the model to write."""

    opening: tuple[int, ...]
    length: int


@dataclass(frozen=True)
class JobData:
    rows: Rows
    """Those that were read."""
    draws: Sequence[Draw]
    check_origin: str
    """Where the check rows come from, or empty if there are none."""
    shortfall: str = ""
    """Why the job cannot run."""
    cautions: tuple[str, ...] = ()
    are_drawn: bool = False
    """Whether an earlier run has sampled the `draws` already."""

    @classmethod
    def read(cls, settings: Settings, source: Source, facts: ModelFacts) -> "JobData":
        vocabulary, method, cautions = vocabulary_of(source), method_of(settings), list[str]()
        needs_data, rows, origin = method.calibrates_on != "nothing", Rows([], []), "not used for calibration"
        tokens = _wanted_tokens(settings, facts)
        if settings.calibration:
            given = settings.model_dump(include={field.name for field in fields(Sampling)})
            sampling = replace(Sampling(**given), tokens=tokens)
            rows = read_rows(settings.calibration, vocabulary, sampling, CHECK_ROWS, cautions.append)
            if not rows.checks:
                rows = rows._replace(checks=rows.calibration[:CHECK_ROWS])
                origin = "calibration rows, as none are spare, so they flatter the result" if needs_data else origin
        if settings.eval_text:
            sampling = Sampling(samples=CHECK_ROWS, seq_len=vocabulary.row_length(None, CHECK_LENGTH))
            rows = rows._replace(checks=read_rows(settings.eval_text, vocabulary, sampling).calibration)
            origin = "from --eval-text"
        rows = Rows(rows.calibration if needs_data else [], _shortened(rows.checks))
        if needs_data and not settings.calibration:
            length = vocabulary.row_length(settings.seq_len, _SAMPLED_LENGTH)
            count = -(-tokens // length) if tokens else settings.samples or _SAMPLED_ROWS
            return cls(rows, [Draw((), length)] * count, origin)
        if not rows.checks:
            caution = "With no data the result is not checked against the source; pass --eval-text FILE for that."
            return cls(rows, [], "", cautions=(caution,))
        added = settings.added_tokens or 0
        if settings.added_tokens is None and settings.method == "tuned" and source.has_tokenizer:
            added = min(sum(map(len, rows.calibration)), _MOST_ADDED_TOKENS)
        draws = _added_draws(rows.calibration, added, vocabulary.row_length(None, _ADDED_LENGTH))
        return cls(rows, draws, origin, cautions=tuple(cautions))

    @property
    def lengths(self) -> list[int]:
        """Of the calibration rows, which is known before any is sampled."""
        return [*(draw.length for draw in self.draws), *map(len, self.rows.calibration)]

    @property
    def sampled_tokens(self) -> int:
        return sum(draw.length for draw in self.draws)

    @property
    def digests(self) -> dict[str, str]:
        is_sampled = self.draws and not self.rows.calibration
        return {
            "calibration": "sampled" if is_sampled else digest(self.rows.calibration),
            "check": digest(self.rows.checks),
        }

    def fitted(self, model_bytes: int, budget: int) -> "JobData":
        """Only a model that fits one actor can sample."""
        if not self.draws or self.are_drawn or model_bytes <= budget:
            return self
        reason = (
            f"The model takes {model_bytes / 2**30:.3g} GiB, too much for an actor with a --memory-budget of "
            f"{budget / 2**30:.3g} GiB to sample its own text"
        )
        if self.rows.calibration:
            return replace(self, draws=[], cautions=(*self.cautions, f"{reason}, so none is added to the rows."))
        advice = "pass --calibration with some 250,000 tokens of text like that which the model will serve"
        return replace(self, shortfall=f"{reason}; {advice}.")

    async def complete(self, tasks: Dispatcher, work: WorkDirectory, seed: int) -> Rows:
        """All the rows. Those that are sampled are kept in the work directory, for a resume to find."""
        if not self.draws:
            return self.rows
        spare = [] if self.rows.calibration else [self.draws[0]] * CHECK_ROWS
        if not (rows := work.samples()):
            rows = await _sample(tasks, [*self.draws, *spare], seed)
            work.store_samples(rows)
        sampled, count = [np.array(row, dtype=np.int64) for row in rows], len(self.draws)
        return Rows([*sampled[:count], *self.rows.calibration], self.rows.checks or _shortened(sampled[count:]))


def _wanted_tokens(settings: Settings, facts: ModelFacts) -> int | None:
    if not settings.tokens_per_expert:
        return settings.tokens
    sparsity = max((layer.experts.count / layer.experts.top_k for layer in facts.layers if layer.experts), default=1)
    return round(settings.tokens_per_expert * sparsity)


def _added_draws(rows: Sequence[Row], tokens: int, length: int) -> list[Draw]:
    """Half start from nothing, and half go on from passages spread over the user's rows."""
    if not (rows and (count := -(-tokens // (2 * length)))):
        return []
    text, width = np.concatenate(rows), max(1, length // _OPENING_SHARE)
    starts = np.linspace(0, max(0, len(text) - width), count).astype(int)
    return [
        *[Draw((), length)] * count,
        *(Draw(tuple(text[start : start + width].tolist()), length) for start in starts),
    ]


async def _sample(tasks: Dispatcher, draws: Sequence[Draw], seed: int) -> list[list[int]]:
    batches = []
    for (_, length), alike in groupby(draws, key=lambda draw: (len(draw.opening), draw.length)):
        openings, step = [draw.opening for draw in alike], max(1, _SAMPLING_BATCH_TOKENS // length)
        batches += [(openings[start : start + step], length) for start in range(0, len(openings), step)]
    # A generator takes 32 bits, so the batches of different seeds are kept far apart within those.
    results = await tasks.gathered(
        tasks.run(
            Stage("sampling calibration text"), sampling_task.sample, *batch, (seed + number * 0x9E3779B1) % 2**32
        )
        for number, batch in enumerate(batches)
    )
    return [row for result in results for row in result.receipt]


def _shortened(rows: list[Row]) -> list[Row]:
    return [row[:CHECK_LENGTH] for row in rows]
