"""Showing a job's events and its summary. Names from users' files are printed as text, never as markup."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import timedelta
from statistics import fmean
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rayquant.errors import listed
from rayquant.events import (
    Evaluation,
    Event,
    Forecast,
    LayerCheck,
    LayerDone,
    Notice,
    Scores,
    Share,
    Stage,
    Started,
    Status,
    Summary,
    Verified,
)
from rayquant.units import size_text

# Without a terminal, a stage gets a line only if nothing else was said for this long.
_QUIET_SECONDS = 20
_LONG_STAGES = ("downloading", "assembling")


class ProgressDisplay:
    """A bar on a terminal and plain lines elsewhere, on standard error."""

    def __init__(self, layer_lines: bool = True) -> None:
        self._layer_lines = layer_lines
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=None)
        self._layers = 0
        self._time_left = ""
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        # Ray reports a lost node on standard output, which is for results.
        self._redirection = redirect_stdout(sys.stderr)
        self._redirection.__enter__()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        self._redirection.__exit__(None, None, None)

    def __call__(self, event: Event) -> None:
        self._bar.start()
        match event:
            case Notice(message):
                self._say(message)
            case Started(layers, first_layer):
                self._layers = layers
                self._bar.update(self._task, total=layers, completed=first_layer)
            case Stage(name, layer):
                text = (name if layer is None else f"layer {layer}: {name}") + self._time_left
                self._bar.update(self._task, description=text)
                if self._bar.disable and (name in _LONG_STAGES or time.monotonic() - self._last_line > _QUIET_SECONDS):
                    self._say(text)
            case LayerDone(layer, fallbacks, check, seconds_left):
                self._time_left = f", {_duration(seconds_left)} left" if seconds_left else ""
                self._bar.update(self._task, completed=layer + 1)
                if self._layer_lines:
                    pieces = [f"layer {layer}: committed ({layer + 1}/{self._layers})"]
                    pieces += [_drift(check)] if check else []
                    pieces += [f"{fallbacks} fallbacks"] if fallbacks else []
                    self._say(", ".join(pieces) + self._time_left)

    def _say(self, text: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(printable(text))


def summary_lines(summary: Summary) -> list[str]:
    lines = _finished_lines(summary) if summary.finished else _stopped_lines(summary)
    return [*lines, *(f"Caution: {caution}" for caution in summary.cautions)]


def _stopped_lines(summary: Summary) -> list[str]:
    stopped = f"Stopped with {summary.committed_layers} of {summary.layers} layers committed"
    if summary.estimated_seconds is None:
        return [f"{stopped}; the same command goes on."]
    return [
        f"{stopped}; the same command without --pilot goes on.",
        f"All {summary.layers} layers would take about {_duration(summary.estimated_seconds)} on this cluster.",
    ]


def _finished_lines(summary: Summary) -> list[str]:
    lines = [f"Wrote {summary.out}: {summary.weight_bytes / 1e6:,.1f} MB of weights, in {_duration(summary.seconds)}."]
    if records := summary.report.records:
        experts = {(record.layer, record.expert) for record in records if record.expert is not None}
        data = f", calibrated on {summary.rows:,} rows ({summary.tokens:,} tokens)" if summary.rows else ""
        worst = max(records, key=lambda record: record.error)
        lines += [
            f"Quantized {len(records):,} linears{f' ({len(experts):,} routed experts)' if experts else ''}{data}.",
            f"Relative error: mean {fmean(r.error for r in records):.4f}, worst {worst.error:.4f} in {worst.module}.",
        ]
        kinds = Counter(record.fallback_kind for record in records if record.fallback)
        lines += [f"Fallback for {count:,} linears: {kind}." for kind, count in kinds.items()]
        lines.append("See rayquant-report.html there; each linear has a row in rayquant-report.parquet.")
    if scores := summary.report.scores:
        lines.append(f"Held-out set ({summary.check_origin}): {_scores(scores)}.")
    return lines


def verification_lines(verified: Verified) -> list[str]:
    lines = list(verified.cautions)
    if verified.files:
        size = size_text(verified.total_bytes)
        lines.append(f"{verified.out} is intact: {verified.files:,} files, {size}, match their hashes.")
    if served := verified.served:
        lines.append(
            f"{served.engine} serves it: over {served.tokens:,} tokens, log-probabilities differ by "
            f"{served.mean_difference:.4f} on average, and by {served.largest_difference:.4f} at most."
        )
    return lines


def status_lines(status: Status) -> list[str]:
    if not status.layers and status.message:
        return [f"{status.state.capitalize()}: {status.message}"]
    progress = f"{status.committed_layers} of {status.layers} layers committed"
    time_left = f", about {_duration(status.seconds_left)} left" if status.seconds_left else ""
    lines = [f"{status.state.capitalize()}: {status.method}, {progress}{time_left}."]
    if status.message:
        lines.append(status.message)
    if status.check:
        lines.append(f"After layer {status.check.layer}: {_drift(status.check)}.")
    if status.scores:
        lines.append(f"Held-out set: {_scores(status.scores)}.")
    return lines


def forecast_lines(forecast: Forecast) -> list[str]:
    lines = [forecast.headline, "", *_share_lines(forecast.shares), ""]
    lines.append(
        f"Output: {size_text(forecast.output_bytes)}; {forecast.bits_per_weight:.2f} bits for each weight, "
        f"and {forecast.bits_per_quantized_weight:.2f} for each quantized one."
    )
    if forecast.copied_files:
        files = listed(forecast.copied_files, 20)
        lines.append(f"Copied beside the weights, {size_text(forecast.copied_bytes)}: {files}.")
    spill = f", of which {size_text(forecast.spill_bytes)} spills to disk" if forecast.spill_bytes else ""
    lines += [
        f"Memory: {size_text(forecast.actor_memory_bytes)} for each of {forecast.workers} actors.",
        f"Object store: {size_text(forecast.object_store_bytes)}{spill}.",
        f"Work directory: up to {size_text(forecast.work_directory_bytes)}.",
        *(f"{engine}: {verdict.status}; {verdict.detail}." for engine, verdict in forecast.verdicts.items()),
        f"Tensor-parallel sizes: {', '.join(map(str, forecast.tensor_parallel_sizes))}.",
        *forecast.cautions,
    ]
    shortfalls = [f"Cannot run: {reason}" for reason in forecast.shortfalls]
    return lines + (shortfalls or ["This cluster suffices."])


def _share_lines(shares: Sequence[Share]) -> list[str]:
    width = max(len(share.name) for share in shares)
    return [
        f"{share.name:<{width}} {share.modules:>7,} x {size_text(share.output_bytes):>10}  {share.treatment}"
        for share in shares
    ]


def evaluation_lines(evaluation: Evaluation) -> list[str]:
    total = f"{evaluation.rows:,} rows, {evaluation.scores.predictions:,} predictions: {_scores(evaluation.scores)}."
    return [*(f"layer {check.layer}: {_drift(check)}" for check in evaluation.layers), total]


def _drift(check: LayerCheck) -> str:
    routing = "" if check.routing is None else f", routing agreement {check.routing:.1%}"
    return f"hidden-state error {check.error:.4f}{routing}"


def _scores(scores: Scores) -> str:
    error = "" if scores.kl_error is None else f" ± {scores.kl_error:.4f}"
    return (
        f"KL {scores.kl:.4f}{error}, perplexity {scores.ppl:.2f} (source {scores.source_ppl:.2f}), "
        f"top-1 agreement {scores.top1:.1%}"
    )


def printable(text: str, allowed: str = "") -> str:
    """With control characters spelt out, so that a file's content cannot drive the terminal."""
    return "".join(one if one.isprintable() or one in allowed else ascii(one)[1:-1] for one in text)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
