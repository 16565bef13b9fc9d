"""One run of `quantize`: plan, commit the layers that are missing, and assemble the output."""

import time
from collections.abc import Sequence
from pathlib import Path

from rayquant.actors.messages import Assignment
from rayquant.actors.pool import Pool
from rayquant.calibration.rows import Row, digest, read_rows
from rayquant.errors import RayquantError
from rayquant.events import LinearRecord, Listener, Notice, Stage, Started, Summary
from rayquant.formats.tensor_files import read_model_headers
from rayquant.methods.registry import METHODS
from rayquant.pipeline import assembly, planning
from rayquant.pipeline.dispatch import drive
from rayquant.pipeline.identity import JOB_FILE
from rayquant.pipeline.layer_loop import LayerLoop
from rayquant.pipeline.model_facts import ModelFacts, vocabulary_of
from rayquant.pipeline.report import read_report, write_report
from rayquant.pipeline.request import Request
from rayquant.pipeline.sizing import plan_execution
from rayquant.pipeline.work_directory import Commit
from rayquant.plan import Plan


class Job:
    def __init__(self, request: Request, listener: Listener, started: float) -> None:
        self.settings, self.source, self.out, self.work = request.settings, request.source, request.out, request.work
        self.listener, self.started = listener, started
        self.rows = self._read_rows()
        self.identity = request.identity.model_copy(update={"data": {"calibration": digest(self.rows)}})
        for folder in (self.out, self.work.folder):
            self.identity.check_may_use(folder)
        self.facts = ModelFacts.of(self.source)
        self.recipe = planning.make_recipe(self.settings, self.facts, sum(map(len, self.rows)))
        self.layers = len(self.facts.layers)
        if (stop := self.settings.stop_after_layer) is not None and stop >= self.layers:
            raise RayquantError(f"stop_after_layer is {stop}, and the model's layers are 0 to {self.layers - 1}.")

    def run(self, pool: Pool) -> Summary:
        plan = self._plan(pool)
        with self.out.locked():
            self.identity.claim(self.out)
            with self.work.folder.locked():
                self.identity.claim(self.work.folder)
                commits = self._recover(plan)
                stop = self.settings.stop_after_layer
                stops_early = stop is not None and stop >= len(commits)
                commits = self._commit_layers(
                    pool, plan, commits, stop + 1 if stop is not None and stops_early else self.layers
                )
                records = tuple(record for commit in commits for record in commit.records)
                if stops_early:
                    return self._summary(len(commits), records, finished=False)
                self._assemble(plan, commits, records)
                return self.conclude(records)

    def conclude(self, records: tuple[LinearRecord, ...] | None = None) -> Summary:
        """For a job whose output is whole."""
        summary = self._summary(self.layers, records or read_report(self.out), finished=True)
        # The file that says whose folder it is goes last, so that a run which is killed here can finish the removal.
        for name in sorted(self.work.folder.names(), key=lambda name: name == JOB_FILE):
            self.work.folder.remove(name)
        self.work.folder.remove()
        return summary

    def _read_rows(self) -> list[Row]:
        settings = self.settings
        if not settings.calibration or METHODS[settings.method].calibrates_on == "nothing":
            return []
        return read_rows(Path(settings.calibration), vocabulary_of(self.source), settings.samples, settings.seq_len)

    def _plan(self, pool: Pool) -> Plan:
        facts, recipe, lengths = self.facts, self.recipe, [len(row) for row in self.rows]
        execution = plan_execution(
            self.settings, pool.hardware(), pool.threads, facts.dtype, facts.layers, lengths, recipe.max_expert_tokens
        )
        scheme = recipe.scheme
        data = f" on {len(lengths):,} rows ({sum(lengths):,} tokens)" if lengths else ""
        self.listener(
            Notice(
                f"{recipe.method}{data}: {scheme.bits} bits, group size {scheme.group_size}, "
                f"{'symmetric' if scheme.symmetric else 'asymmetric'}, {recipe.format} format; "
                f"{pool.size} x {execution.hardware.processor}."
            )
        )
        for caution in planning.cautions(recipe, self.source, facts):
            self.listener(Notice(caution))
        config = planning.quantization_config(recipe, self.source, facts)
        return Plan(recipe, execution, facts.dtype, facts.layers, facts.names, config)

    def _recover(self, plan: Plan) -> list[Commit]:
        commits, damaged = self.work.recover(self.layers)
        if damaged:
            self.listener(Notice(f"The saved layer {len(commits)} is damaged, so work restarts there."))
        if self.work.earlier_execution() != plan.execution:
            self.work.drop_saves()
            if commits:
                reason = "The hardware, threads, memory budget or library versions changed"
                self.listener(Notice(f"{reason}, so the bytes may differ from an unbroken run's."))
        if commits:
            self.listener(Notice(f"Resuming with {len(commits)} of {self.layers} layers committed."))
        self.work.store_plan(plan)
        return commits

    def _commit_layers(self, pool: Pool, plan: Plan, commits: list[Commit], end: int) -> list[Commit]:
        self.listener(Started(self.layers, len(commits)))
        if len(commits) == end:
            return commits
        source, save_every = self.source, self.settings.save_every
        pool.assign(Assignment(plan, source.folder, source.config, source.entries, self.work.folder))
        return drive(
            pool,
            self.listener,
            lambda tasks: LayerLoop(tasks, plan, self.work, save_every).run(self.rows, commits, end),
        )

    def _assemble(self, plan: Plan, commits: Sequence[Commit], records: Sequence[LinearRecord]) -> None:
        self.listener(Stage("assembling"))
        entries = assembly.output_entries(plan, self.source, self.facts, self.work.folder, commits)
        assembly.write_weights(self.out, entries, self.source, self.settings.shard_size * 10**6)
        assembly.copy_side_files(self.out, self.source)
        write_report(self.out, records)
        assembly.write_config(self.out, self.source, plan)

    def _summary(self, committed: int, records: tuple[LinearRecord, ...], finished: bool) -> Summary:
        return Summary(
            out=self.out.path,
            finished=finished,
            layers=self.layers,
            committed_layers=committed,
            rows=len(self.rows),
            tokens=sum(map(len, self.rows)),
            records=records,
            weight_bytes=sum(entry.nbytes for entry in read_model_headers(self.out).values()) if finished else 0,
            seconds=time.monotonic() - self.started,
        )
