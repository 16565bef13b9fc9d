"""The rows that a job calibrates on and checks itself with: from files, or sampled from the model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rayquant.actors import sampling_task
from rayquant.calibration.rows import Row, Rows, digest, read_rows
from rayquant.errors import RayquantError
from rayquant.events import Stage
from rayquant.methods.registry import METHODS
from rayquant.pipeline.dispatch import Dispatcher, gathered
from rayquant.pipeline.model_facts import vocabulary_of
from rayquant.pipeline.source import Source
from rayquant.pipeline.work_directory import WorkDirectory
from rayquant.plan import Execution
from rayquant.settings import Settings

CHECK_ROWS, CHECK_LENGTH = 4, 256
_FILE_SAMPLES, _SAMPLED_ROWS, _SAMPLED_LENGTH = 128, 32, 512
_SAMPLING_BATCH_TOKENS = 20_000


@dataclass(frozen=True)
class JobData:
    rows: Rows
    lengths: list[int]
    """Of the calibration rows, which is known before they are sampled."""
    check_origin: str
    """Where the check rows come from, or empty if there are none."""
    is_sampled: bool = False

    @classmethod
    def read(cls, settings: Settings, source: Source) -> "JobData":
        vocabulary, needs_data = vocabulary_of(source), METHODS[settings.method].calibrates_on != "nothing"
        rows, origin = Rows([], []), "not used for calibration"
        if settings.calibration:
            samples = settings.samples or _FILE_SAMPLES
            rows = read_rows(Path(settings.calibration), vocabulary, samples, settings.seq_len, CHECK_ROWS)
            if not rows.checks:
                rows = rows._replace(checks=rows.calibration[:CHECK_ROWS])
                origin = "calibration rows, as none are spare, so they flatter the result" if needs_data else origin
        if settings.eval_text:
            length = vocabulary.row_length(None, CHECK_LENGTH)
            rows = rows._replace(checks=read_rows(Path(settings.eval_text), vocabulary, CHECK_ROWS, length).calibration)
            origin = "from --eval-text"
        rows = Rows(rows.calibration if needs_data else [], _shortened(rows.checks))
        if needs_data and not settings.calibration:
            lengths = [vocabulary.row_length(settings.seq_len, _SAMPLED_LENGTH)] * (settings.samples or _SAMPLED_ROWS)
            return cls(rows, lengths, origin, is_sampled=True)
        return cls(rows, [len(row) for row in rows.calibration], origin if rows.checks else "")

    @property
    def digests(self) -> dict[str, str]:
        calibration = "sampled" if self.is_sampled else digest(self.rows.calibration)
        return {"calibration": calibration, "check": digest(self.rows.checks)}

    def check_can_sample(self, source: Source, execution: Execution) -> None:
        item_bytes = 4 if execution.compute_dtype == "float32" else 2
        needed = item_bytes * sum(entry.nbytes // entry.item_bytes for entry in source.entries.values())
        if self.is_sampled and needed > execution.memory_budget:
            raise RayquantError(
                f"The model takes {needed / 2**30:.3g} GiB, too much for an actor with a --memory-budget of "
                f"{execution.memory_budget / 2**30:.3g} GiB to sample its own text; pass --calibration with some "
                "250,000 tokens of text like that which the model will serve, as plain text or JSON Lines."
            )

    async def complete(self, tasks: Dispatcher, work: WorkDirectory, seed: int) -> Rows:
        """All the rows. Those that are sampled are kept in the work directory, for a resume to find."""
        if not self.is_sampled:
            return self.rows
        if not (rows := work.samples()):
            count, length = len(self.lengths) + CHECK_ROWS, self.lengths[0]
            step, stage = max(1, _SAMPLING_BATCH_TOKENS // length), Stage("sampling calibration text")
            batches = await gathered(
                tasks.run(stage, sampling_task.sample, min(step, count - start), length, seed << 24 | start)
                for start in range(0, count, step)
            )
            rows = [row for batch in batches for row in batch.receipt]
            work.store_samples(rows)
        sampled = [np.array(row, dtype=np.int64) for row in rows]
        return Rows(sampled[:-CHECK_ROWS], self.rows.checks or _shortened(sampled[-CHECK_ROWS:]))


def _shortened(rows: list[Row]) -> list[Row]:
    return [row[:CHECK_LENGTH] for row in rows]
