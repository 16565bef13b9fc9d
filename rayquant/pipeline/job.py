"""One run of `quantize`: plan, commit the layers that are missing, and assemble the output."""

import time
from collections.abc import Sequence
from dataclasses import replace

from rayquant.actors.messages import Assignment, StoredModel
from rayquant.actors.pool import Pool
from rayquant.errors import RayquantError
from rayquant.events import Listener, Notice, Report, Stage, Started, Summary
from rayquant.formats.tensor_files import read_model_headers
from rayquant.pipeline import assembly, planning
from rayquant.pipeline.dispatch import Dispatcher, drive
from rayquant.pipeline.job_data import JobData
from rayquant.pipeline.layer_loop import LayerLoop, stop_if_blown_up
from rayquant.pipeline.model_facts import ModelFacts
from rayquant.pipeline.report import read_report, report_of, write_report
from rayquant.pipeline.request import Request
from rayquant.pipeline.sizing import plan_execution
from rayquant.pipeline.work_directory import Commit
from rayquant.plan import Plan


class Job:
    """Making one reads the data and the model's structure, and writes nothing."""

    def __init__(self, request: Request, listener: Listener, started: float) -> None:
        self.settings, self.source, self.out, self.work = request.settings, request.source, request.out, request.work
        self.listener, self.started = listener, started
        self.data = JobData.read(self.settings, self.source)
        self.identity = request.identity.model_copy(update={"data": self.data.digests})
        for folder in (self.out, self.work.folder):
            self.identity.check_may_use(folder)
        self.facts = ModelFacts.of(self.source)
        self.recipe = planning.make_recipe(self.settings, self.facts, sum(self.data.lengths))
        self.layers = len(self.facts.layers)
        if (stop := self.settings.stop_after_layer) is not None and stop >= self.layers:
            raise RayquantError(f"stop_after_layer is {stop}, and the model's layers are 0 to {self.layers - 1}.")

    def run(self, pool: Pool) -> Summary:
        plan = self._plan(pool)
        with self.identity.holding(self.out), self.identity.holding(self.work.folder):
            commits, stop = self._recover(plan), self.settings.stop_after_layer
            if stop is not None and stop >= len(commits):
                commits = self._commit_layers(pool, plan, commits, stop + 1)
                return self._summary(report_of(commits), len(commits), finished=False)
            commits = self._commit_layers(pool, plan, commits, self.layers)
            self._assemble(plan, commits)
            return self.conclude()

    def conclude(self) -> Summary:
        """For a job whose output is whole."""
        summary = self._summary(read_report(self.out), self.layers, finished=True)
        self.work.clear()
        return summary

    def _plan(self, pool: Pool) -> Plan:
        facts, recipe, data = self.facts, self.recipe, self.data
        execution = plan_execution(self.settings, pool.hardware(), pool.threads, facts, data.lengths, recipe)
        data.check_can_sample(self.source, execution)
        for message in (
            planning.headline(recipe, execution, data, pool.size),
            *planning.cautions(recipe, self.source, facts, data),
        ):
            self.listener(Notice(message))
        config = planning.quantization_config(recipe, self.source, facts)
        return Plan(recipe, execution, facts.dtype, facts.layers, facts.names, config)

    def _recover(self, plan: Plan) -> list[Commit]:
        commits, damaged = self.work.recover(self.layers)
        if damaged:
            self.listener(Notice(f"The saved layer {len(commits)} is damaged, so work restarts there."))
        for commit in commits:
            stop_if_blown_up(commit, self.settings)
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
        async def commit(tasks: Dispatcher) -> list[Commit]:
            rows = await self.data.complete(tasks, self.work, self.settings.seed)
            self.listener(Started(self.layers, len(commits)))
            return await LayerLoop(tasks, plan, self.work, self.settings, commits, end).run(rows)

        if len(commits) == end:
            return commits
        source = StoredModel(self.source.folder, self.source.entries, None, plan.names)
        ours = replace(source, quantization=plan.quantization_config)
        pool.assign(Assignment(plan, self.source.config, source, ours, self.work.folder))
        return drive(pool, self.listener, commit)

    def _assemble(self, plan: Plan, commits: Sequence[Commit]) -> None:
        self.listener(Stage("assembling"))
        entries = assembly.output_entries(self.recipe, self.source, self.facts, self.work.folder, commits)
        assembly.write_weights(self.out, entries, self.source, self.settings.shard_size * 10**6)
        assembly.copy_side_files(self.out, self.source)
        write_report(self.out, report_of(commits))
        assembly.write_config(self.out, self.source, plan.quantization_config)

    def _summary(self, report: Report, committed: int, finished: bool) -> Summary:
        return Summary(
            out=self.out.path,
            finished=finished,
            layers=self.layers,
            committed_layers=committed,
            rows=len(self.data.lengths),
            tokens=sum(self.data.lengths),
            report=report,
            check_origin=self.data.check_origin,
            weight_bytes=sum(entry.nbytes for entry in read_model_headers(self.out).values()) if finished else 0,
            seconds=time.monotonic() - self.started,
        )
