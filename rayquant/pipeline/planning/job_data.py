"""The rows that a job calibrates on and checks itself with: from the user's data, or sampled from the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rayquant.actors import sampling_task
from rayquant.calibration.held_out import HELD_OUT_LENGTH, HELD_OUT_ROWS, LEAST_SCORED_ROWS
from rayquant.calibration.rows import Row, Sampling, Vocabulary, digest
from rayquant.errors import RayquantError
from rayquant.events import Stage
from rayquant.methods.registry import method_of
from rayquant.pipeline.dispatch import Dispatcher
from rayquant.pipeline.planning.job_rows import JobRows, read_as_first_release, read_job_rows, shortened
from rayquant.pipeline.planning.model_info import ModelFacts, vocabulary_of
from rayquant.pipeline.source import Source
from rayquant.pipeline.state.work_directory import WorkDirectory
from rayquant.settings import Settings

MAX_SAMPLED_ROWS = 100_000
_SAMPLED_ROWS = 32
_SAMPLED_LENGTH = 512
_SAMPLING_BATCH_TOKENS = 20_000
# Rows that add to the user's are short, since many short ones are more varied and quicker to sample.
_ADDED_LENGTH = 128
_OPENING_SHARE = 4
_MOST_ADDED_TOKENS = 32768
# Stored beside a job's digests. It changes when the same data gives other rows, and the first release has none.
_READING = {"reading": "2"}


class Draw(NamedTuple):
    """A row for the model to write."""

    opening: tuple[int, ...]
    length: int


@dataclass(frozen=True)
class JobData:
    rows: JobRows
    """Those that were read."""
    draws: Sequence[Draw]
    digests: dict[str, str]
    """For the job's identity."""
    cautions: tuple[str, ...] = ()
    shortfall: str = ""
    """Why the job cannot run."""
    are_drawn: bool = False
    """Whether an earlier run has sampled the `draws` already."""

    @classmethod
    def read(
        cls, settings: Settings, source: Source, facts: ModelFacts, stored_digests: Mapping[str, str]
    ) -> "JobData":
        vocabulary = vocabulary_of(source)
        calibrates = method_of(settings).calibrates_on != "nothing"
        tokens = _wanted_tokens(settings, facts)
        given = settings.model_dump(include={field.name for field in fields(Sampling)})
        sampling = replace(Sampling(**given), tokens=tokens) if settings.calibration else Sampling()
        is_of_first_release = bool(stored_digests) and not stored_digests.keys() & _READING.keys()
        read = read_as_first_release if is_of_first_release else read_job_rows
        rows = read(settings, vocabulary, sampling, calibrates)

        is_sampled = calibrates and not settings.calibration
        if is_sampled:
            draws = _own_draws(settings, vocabulary, tokens)
            rows = rows if rows.check_origin else replace(rows, check_origin="sampled apart from the calibration rows")
        else:
            draws = _added_draws(rows.calibration, _added_tokens(settings, source, rows), vocabulary)
        cautions = rows.cautions
        if not rows.check_origin:
            cautions += ("With no data the result is not checked against the source; pass --eval-text FILE for that.",)

        digests = {"calibration": "sampled" if is_sampled else digest(rows.calibration), "check": digest(rows.checks)}
        data = cls(rows, draws, digests, cautions)
        if is_of_first_release:
            return data._allowing_other_hub_files(settings, stored_digests)
        return replace(data, digests=digests | _READING)

    def _allowing_other_hub_files(self, settings: Settings, stored: Mapping[str, str]) -> "JobData":
        """The first release chose other files of some hub data sets. The layers that it committed are still good."""
        sources = {"calibration": settings.calibration, "check": (*settings.calibration, *settings.eval_text)}
        excused = {use: stored[use] for use in sources if any(source.is_on_hub for source in sources[use])}
        if excused.items() <= self.digests.items():
            return self
        caution = "The hub data set gives other rows than when an earlier rayquant began this job, which goes on."
        return replace(self, digests=self.digests | excused, cautions=(*self.cautions, caution))

    @property
    def check_origin(self) -> str:
        return self.rows.check_origin

    @property
    def lengths(self) -> list[int]:
        """Of the calibration rows, which is known before any is sampled."""
        return [*(draw.length for draw in self.draws), *map(len, self.rows.calibration)]

    @property
    def sampled_tokens(self) -> int:
        return sum(draw.length for draw in self.draws)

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

    async def complete(self, tasks: Dispatcher, work: WorkDirectory, seed: int) -> JobRows:
        """All the rows. Those that are sampled are kept in the work directory, for a resume to find."""
        if not self.draws:
            return self.rows
        sampled = work.samples()
        if not sampled:
            held_out = Draw((), min(HELD_OUT_LENGTH, self.draws[0].length))
            check_draws = [] if self.rows.checks else [held_out] * HELD_OUT_ROWS
            sampled = await _sample(tasks, [*self.draws, *check_draws], seed)
            work.store_samples(sampled)
        return self._with_samples(sampled)

    def public_checks(self, work: WorkDirectory) -> list[list[int]]:
        """The rows that were scored, if the model wrote them or they are open to all on the hub. Otherwise none."""
        rows = self._with_samples(work.samples() or []) if self.draws else self.rows
        return [row.tolist() for row in rows.checks] if rows.give_a_score and rows.are_public else []

    def _with_samples(self, samples: list[list[int]]) -> JobRows:
        sampled = [np.array(row, dtype=np.int64) for row in samples]
        count = len(self.draws)
        rows = replace(self.rows, calibration=[*sampled[:count], *self.rows.calibration])
        if rows.checks:
            return rows
        checks = shortened(sampled[count:])
        return replace(rows, checks=checks, give_a_score=len(checks) >= LEAST_SCORED_ROWS, are_public=True)


def _wanted_tokens(settings: Settings, facts: ModelFacts) -> int | None:
    if not settings.tokens_per_expert:
        return settings.tokens
    sparsity = max((layer.experts.count / layer.experts.top_k for layer in facts.layers if layer.experts), default=1)
    return round(settings.tokens_per_expert * sparsity)


def _own_draws(settings: Settings, vocabulary: Vocabulary, tokens: int | None) -> list[Draw]:
    length = vocabulary.row_length(settings.seq_len, _SAMPLED_LENGTH)
    count = -(-tokens // length) if tokens else settings.samples or _SAMPLED_ROWS
    _check_sampled_rows(count)
    return [Draw((), length)] * count


def _check_sampled_rows(count: int) -> None:
    if count > MAX_SAMPLED_ROWS:
        raise RayquantError(
            f"The model would write {count:,} rows of its own, and the limit is {MAX_SAMPLED_ROWS:,}; "
            "ask for fewer, or give them with --calibration."
        )


def _added_tokens(settings: Settings, source: Source, rows: JobRows) -> int:
    if settings.added_tokens is None and settings.method == "tuned" and source.has_tokenizer:
        return min(sum(map(len, rows.calibration)), _MOST_ADDED_TOKENS)
    return settings.added_tokens or 0


def _added_draws(rows: Sequence[Row], tokens: int, vocabulary: Vocabulary) -> list[Draw]:
    """Half start from nothing, and half go on from passages spread over the user's rows."""
    if not (rows and tokens):
        return []
    length = vocabulary.row_length(None, _ADDED_LENGTH)
    count = -(-tokens // (2 * length))
    _check_sampled_rows(2 * count)
    text = np.concatenate(rows)
    width = max(1, length // _OPENING_SHARE)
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
