"""One run of `quantize`: plan, commit the layers that are missing, and assemble the output behind them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from rayquant.actors import storage_tasks
from rayquant.actors.messages import Assignment, StoredModel
from rayquant.actors.pool import Pool
from rayquant.blueprint import Plan
from rayquant.errors import RayquantError
from rayquant.events import Event, Listener, Notice, Report, Stage, Started, Summary
from rayquant.methods.registry import method_of
from rayquant.pipeline.dispatch import Dispatcher, drive
from rayquant.pipeline.layer_loop import LayerLoop, convert, stop_if_blown_up
from rayquant.pipeline.monitoring.eta import StageClock, TimeLeft
from rayquant.pipeline.monitoring.progress import Progress
from rayquant.pipeline.output.assembly import Assembler
from rayquant.pipeline.output.config import output_config
from rayquant.pipeline.output.documents import documents
from rayquant.pipeline.output.finishing import finish_output, open_output, weight_bytes
from rayquant.pipeline.output.folder import OutputFolder
from rayquant.pipeline.output.record import is_finished
from rayquant.pipeline.output.report import read_report, report_of
from rayquant.pipeline.output.verification import cautions_about, verify
from rayquant.pipeline.output.weight_files import ShardWriter
from rayquant.pipeline.planning.earlier_run import EarlierRun
from rayquant.pipeline.planning.forecast import shortfalls
from rayquant.pipeline.planning.planner import Planner
from rayquant.pipeline.request import Request
from rayquant.pipeline.state.file_names import JOB_FILE, PROGRESS_FILE
from rayquant.pipeline.state.lease import Lease
from rayquant.pipeline.state.work_directory import Commit
from rayquant.reporting.origin import Origin


class Job:
    """Making one reads the data and the model's structure, and writes nothing."""

    def __init__(self, request: Request, listener: Listener, started: float) -> None:
        self.settings, self.out, self.work = request.settings, request.out, request.work
        self.listener, self.started = listener, started
        earlier = EarlierRun(request.stored.data if request.stored else {}, self.work.earlier_dtype())
        self.planner = Planner(self.settings, request.source, earlier)
        self.source = self.planner.source
        self.identity = request.identity.model_copy(update={"data": self.planner.data.digests})
        for folder in (self.out,) if request.is_finished else (self.out, self.work.folder):
            self.identity.check_may_use(folder)
        self.planner.data = replace(self.planner.data, are_drawn=bool(self.work.samples()))
        self.layers, self._out_lease = len(self.planner.facts.layers), Lease(self.out)
        self._extras: list[Commit] = []
        self._hub_id, self._clock = request.hub_id, StageClock()

    def run(self, pool: Pool) -> Summary:
        plan = self._plan(pool)
        with self._holding_folders() as out, self._reporting(pool) as time_left, self.source.files.unchanged():
            pool.assign(self._assignment(plan))
            commits = self._recover(pool, plan)
            if (end := self._early_end(len(commits))) is not None:
                self._commit_layers(pool, plan, commits, end, lambda *_: None)
                estimate = time_left.seconds_for(0, end) if self.settings.pilot else None
                return self._summary(report_of(commits, self._clock.take()), end, estimate)
            self._finish(pool, plan, commits, out)
        return self._conclude()

    def recall(self) -> Summary:
        """For a job that an earlier run has finished."""
        self.listener(Stage("verifying"))
        verify(self.out, with_card=False)
        return self._conclude()

    def _conclude(self) -> Summary:
        # The progress file goes last. Without it, what is in the work directory now is another job's.
        if self.out.has(PROGRESS_FILE):
            with self._out_lease.held(self.listener):
                if self.identity.has_claimed(self.work.folder):
                    self.work.clear(self.listener)
                self.out.remove(PROGRESS_FILE)
        size = weight_bytes(self.out, has_adapter=bool(self.settings.adapter_rank))
        summary = self._summary(read_report(self.out), self.layers, weight_bytes=size)
        return replace(summary, cautions=(*summary.cautions, *cautions_about(self.out)))

    def _plan(self, pool: Pool) -> Plan:
        cluster = pool.cluster()
        plan = self.planner.plan(cluster)
        if shortfall := next(shortfalls(self.planner, plan, cluster, self.out, self.work.folder), None):
            raise RayquantError(shortfall)
        for message in (self.planner.headline(cluster), *self.planner.cautions()):
            self.listener(Notice(message))
        return plan

    def _assignment(self, plan: Plan) -> Assignment:
        source, work = self.source, self.work
        model = StoredModel(source.folder, source.entries, source.quantization, plan.names, source.paddings)
        name = source.name_with(work.folder)
        return Assignment(plan, source.config, model, None, work.folder, work.lease.name, name, source.trusted)

    @contextmanager
    def _holding_folders(self) -> Iterator[OutputFolder]:
        with self._out_lease.held(self.listener):
            if is_finished(self.out):
                raise RayquantError(f"Another rayquant job has just finished {self.out}.")
            self.identity.claim(self.out)
            out = open_output(self.out, self.source, has_adapter=bool(self.settings.adapter_rank))
            with self.work.claimed(self.identity, self.listener):
                yield out

    @contextmanager
    def _reporting(self, pool: Pool) -> Iterator[TimeLeft]:
        progress = Progress(self.out, self.settings.method, self.layers)

        def listener(event: Event) -> None:
            for hear in (self._clock, progress, self.listener):
                hear(event)

        time_left = TimeLeft(listener, method_of(self.settings).is_pipelined, self.planner.layer_weights())
        pool.listener, failure = time_left, None
        try:
            yield time_left
        except BaseException as error:
            failure = error
            raise
        finally:
            with suppress(OSError, RayquantError):  # the failure may well be the storage's own
                self._out_lease.confirm()
                progress.stop(failure)

    def _recover(self, pool: Pool, plan: Plan) -> list[Commit]:
        """The layers up to the first that is not soundly committed. Everything later followed from that one."""
        commits = self.work.commits()

        async def verify(tasks: Dispatcher) -> list[bool]:
            checks = (tasks.run(Stage("verifying"), storage_tasks.verify, one.parts, role="storage") for one in commits)
            return [result.receipt for result in await tasks.gathered(checks)]

        del commits[[*drive(pool, verify), False].index(False) :]
        if self.work.drop_layers(len(commits), self.layers):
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

    def _early_end(self, committed: int) -> int | None:
        stop, pilot = self.settings.stop_after_layer, self.settings.pilot
        ends = [stop + 1] if stop is not None and stop >= committed else []
        return min([*ends, committed + pilot] if pilot and committed + pilot < self.layers else ends, default=None)

    def _commit_layers(
        self,
        pool: Pool,
        plan: Plan,
        commits: list[Commit],
        end: int,
        on_commit: Callable[[int | None, Commit], None],
        with_extras: bool = False,
    ) -> None:
        conversions = self.planner.layout.conversions
        loop = LayerLoop(plan, conversions, self.work, self.settings, commits, end, on_commit, self._clock)

        async def convert_extras(tasks: Dispatcher) -> None:
            self._extras.append(await convert(tasks, None, conversions.get(None, ())))
            on_commit(None, self._extras[0])

        async def commit(tasks: Dispatcher) -> None:
            if with_extras and not self._extras:
                tasks.start(convert_extras(tasks))
            if len(commits) < end:
                rows = await self.planner.data.complete(tasks, self.work, self.settings.seed)
                tasks.listener(Started(self.layers, len(commits)))
                await loop.run(tasks, rows)

        drive(pool, commit, lambda: len(commits))

    def _finish(self, pool: Pool, plan: Plan, commits: list[Commit], out: OutputFolder) -> None:
        layout = self.planner.layout
        with ShardWriter(out) as writer:
            assembler = Assembler(layout, self.source, self.work.folder, writer, self.settings.shard_size * 10**6)
            for layer, commit in enumerate(commits):
                assembler.add(layer, commit)
            self._commit_layers(pool, plan, commits, self.layers, assembler.add, with_extras=True)
            self.listener(Stage("assembling"))
            weights = assembler.finish()

        report = report_of(commits, self._clock.take(), self._extras)
        data = self.planner.data
        origin = Origin.of(self.settings, self._hub_id, data.lengths, data.sampled_tokens, data.check_origin)
        output = layout.for_engines if self.settings.rounding else None
        files = weights.descriptions | documents(out, self.source, weights, self._hub_id, output, (report, origin))
        is_untied = bool(layout.scope.end_schemes)
        config = output_config(self.source.config, layout.final_config(report.records), output, is_untied)
        self._out_lease.confirm()
        finish_output(out, self.source, files, config, also_recorded=[JOB_FILE])

    def _summary(self, report: Report, committed: int, estimate: float | None = None, weight_bytes: int = 0) -> Summary:
        return Summary(
            out=str(self.out),
            finished=bool(weight_bytes),
            layers=self.layers,
            committed_layers=committed,
            rows=len(self.planner.data.lengths),
            tokens=sum(self.planner.data.lengths),
            report=report,
            check_origin=self.planner.data.check_origin,
            weight_bytes=weight_bytes,
            seconds=time.monotonic() - self.started,
            estimated_seconds=estimate,
            cautions=tuple(self.planner.cautions()),
        )
