"""Time what users wait for beside the main job, through the command and the API, each against a yardstick.

python scripts/waits_benchmark.py FOLDER TEXT.txt [--only export eval] [--section waits]

The small model is SmolLM2-135M and the large one SmolLM2-1.7B, with 12 times the weights. The API is timed in a
process that has imported everything already; its jobs still start their own Ray.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import random_model
import torch
import transformers
from floors import Rates, best_seconds
from tables import publish, table

import rayquant
from rayquant.calibration.rows import Sampling, read_rows
from rayquant.events import Event, TaskDone
from rayquant.pipeline.planning.model_info import vocabulary_of
from rayquant.pipeline.source import Source
from rayquant.settings import Settings

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M", "1.7B": "HuggingFaceTB/SmolLM2-1.7B"}
once = partial(best_seconds, repeats=1)


class Wait(NamedTuple):
    name: str
    command: float | None
    api: float | None
    yardstick: str
    yardstick_seconds: float

    @property
    def ratio(self) -> float:
        return (self.command or self.api) / self.yardstick_seconds


def command(*words: object) -> float:
    return once(partial(subprocess.run, [sys.executable, "-m", "rayquant", *map(str, words)], check=True, stdout=2))


class Waits:
    def __init__(self, folder: Path, text: Path) -> None:
        self.folder, self.text = folder, text
        self.sources = {size: Path(Source.open(name, download=True).folder.path) for size, name in MODELS.items()}
        random_model.write_model("small-moe", tiny := self.fresh("tiny"), 1, 8, hollow=True)
        # The same commands on next to nothing. The very first may find its libraries on disk, not in memory.
        self.job_start = min(command("quantize", tiny, self.fresh("nothing"), "--method", "rtn") for _ in range(2))
        self.export_start = command("export", folder / "nothing", self.fresh("new"), "--format", "compressed-tensors")

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def rounded(self, size: str) -> Path:
        if not (out := self.folder / f"rtn-{size}").exists():
            rayquant.quantize(self.sources[size], out, method="rtn", format="gptq")
        return out

    def copying(self, folder: Path) -> float:
        def copy() -> None:
            for file in folder.glob("*.safetensors"):
                with file.open("rb") as source, (self.folder / "copy").open("wb") as destination:
                    shutil.copyfileobj(source, destination, 16 << 20)
                    os.fsync(destination.fileno())

        return once(copy)

    def help(self) -> Iterator[Wait]:
        yield Wait("`--help`", min(command("--help") for _ in range(3)), None, "goal", 0.5)

    def plan(self) -> Iterator[Wait]:
        random_model.write_model("deepseek-v3", huge := self.fresh("hollow"), None, None, fp8=True, hollow=True)
        rows = random_model.write_rows(huge, self.folder / "hollow.jsonl", 128, 2048)
        for size, model, data in (("135M", self.sources["135M"], self.text), ("671B", huge, rows)):
            seconds = (
                command("plan", model, "--calibration", data),
                once(partial(rayquant.plan, model, calibration=data)),
            )
            yield Wait(f"`plan`, {size}", *seconds, "goal", 10)

    def rtn(self) -> Iterator[Wait]:
        for size, model in self.sources.items():
            by_command = command("quantize", model, self.fresh(f"rtn-{size}"), "--method", "rtn", "--format", "gptq")
            by_api = once(partial(rayquant.quantize, model, self.fresh("new"), method="rtn"))
            yield Wait(
                f"`rtn` and assembly, {size}",
                by_command,
                by_api,
                "start-up, and a copy",
                self.job_start + self.copying(model),
            )

    def export(self) -> Iterator[Wait]:
        for size in self.sources:
            for name in ("awq", "dense"):
                by_command = command("export", out := self.rounded(size), self.fresh("new"), "--format", name)
                by_api = once(partial(rayquant.export, out, new := self.fresh("new"), format=name))
                yield Wait(
                    f"`export` to {name}, {size}",
                    by_command,
                    by_api,
                    "start-up, and a copy",
                    self.export_start + self.copying(new),
                )

    def eval(self) -> Iterator[Wait]:
        for size, samples in (("135M", 8), ("135M", 80), ("1.7B", 8)):
            model, out = self.sources[size], self.rounded(size)
            by_command = command("eval", model, out, "--text", self.text, "--samples", samples)
            by_api = (
                once(partial(rayquant.evaluate, model, out, text=self.text)) if (size, samples) == ("135M", 8) else None
            )
            plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
            batch = best_seconds(partial(plain, torch.arange(4 * 512).view(4, 512), use_cache=False), 2)
            yield Wait(
                f"`eval`, {size}, {samples} rows",
                by_command,
                by_api,
                "start-up, and two forward passes",
                self.job_start + 2 * batch * samples / 4,
            )

    def calibration(self) -> Iterator[Wait]:
        vocabulary, content = vocabulary_of(Source.open(self.sources["135M"], download=False)), self.text.read_text()
        tokenizer, documents = vocabulary.tokenizer(), [content[at : at + 6000] for at in range(0, len(content), 6000)]
        for count in (128, 1280):
            texts = [f"{number} {documents[number % len(documents)]}" for number in range(count)]
            (file := self.folder / "texts.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts))
            seconds = best_seconds(
                partial(read_rows, Settings(calibration=file).calibration, vocabulary, Sampling(samples=count)), 2
            )
            yield Wait(
                f"loading {count:,} documents",
                None,
                seconds,
                "the tokenizer",
                best_seconds(partial(tokenizer, texts), 2),
            )

    def resume(self) -> Iterator[Wait]:
        for size, model in self.sources.items():
            job = partial(
                rayquant.quantize,
                model,
                self.fresh("new"),
                method="gptq",
                calibration=self.text,
                samples=8,
                seq_len=512,
            )
            job(stop_after_layer=0)
            started = time.time()
            tasks = self.tasks_of(partial(job, stop_after_layer=1))
            seconds = min(
                task.started for task in tasks if task.stage.layer == 1 and task.stage.name.startswith("observing")
            )
            yield Wait(f"a resume reaching new work, {size}", None, seconds - started, "start-up", self.job_start)

    def sampling(self) -> Iterator[Wait]:
        model, rates = self.sources["135M"], Rates.measured()
        weights = sum(entry.nbytes for entry in Source.open(model, download=False).entries.values()) / 2
        for length in (51, 512):
            tasks = self.tasks_of(
                partial(rayquant.quantize, model, self.fresh("new"), seq_len=length, stop_after_layer=0)
            )
            seconds = sum(task.seconds for task in tasks if task.stage.name.startswith("sampling"))
            floor = length * max(2 * 36 * weights / rates.fast, 2 * weights / rates.copying)
            yield Wait(f"self-sampling 36 rows of {length}, 135M", None, seconds, "its arithmetic, or its bytes", floor)

    @staticmethod
    def tasks_of(job: Callable[..., object]) -> list[TaskDone]:
        events: list[Event] = []
        job(on_event=events.append)
        return [event for event in events if isinstance(event, TaskDone)]


def main() -> None:
    names = ["help", "plan", "rtn", "export", "eval", "calibration", "resume", "sampling"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the models that are written")
    parser.add_argument("text", type=Path, help="at least 50,000 tokens")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--section", help="also write the table into this section of docs/benchmarks.md")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    waits, found = Waits(args.folder, args.text), []
    with torch.no_grad():
        for wait in (wait for name in args.only for wait in getattr(waits, name)()):
            print(wait, file=sys.stderr, flush=True)
            found.append(wait)
    rows = [
        {
            "Wait": wait.name,
            "Command, s": f"{wait.command:.1f}" if wait.command else "",
            "API, s": f"{wait.api:.1f}" if wait.api else "",
            "Yardstick": f"{wait.yardstick}: {wait.yardstick_seconds:.1f} s",
            "Ratio": f"{wait.ratio:.1f}",
        }
        for wait in sorted(found, key=lambda wait: -wait.ratio)
    ]
    starts = f"Start-up is {waits.job_start:.1f} s for a job and {waits.export_start:.1f} s for an export."
    publish(f"{table(rows)}\n\n{starts}", args.section)


if __name__ == "__main__":
    main()
