"""The command line. Its flags are made from the settings' own definitions."""

import gc
import inspect
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rayquant import api
from rayquant.calibration.sources import DataSource
from rayquant.cli import display
from rayquant.errors import RayquantError
from rayquant.settings import Engine, EvalSettings, ExportSettings, GenerateSettings, Settings, VerifySettings
from rayquant.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
Command = Callable[..., None]
Model = Annotated[str, typer.Argument(help="A folder, an s3:// or gs:// URI, or an id on the Hugging Face hub.")]
RecipeFile = Annotated[
    str | None,
    typer.Option(help="A YAML recipe with any settings, or a built-in one's name; flags win.", metavar="FILE|NAME"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_REPEATABLE = (tuple[DataSource, ...], tuple[Engine, ...])
_INTERRUPTED = 130
_COLLECTIONS_PER_FULL_ONE = 1000


def metavar(field: FieldInfo) -> str:
    """How a flag's value is shown in help."""
    kinds = (field.annotation, *get_args(field.annotation))
    choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
    return "|".join(map(str, choices)) or ("N" if {int, float} & set(kinds) else "TEXT")


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any
    if field.annotation in (bool, bool | None):
        kind = bool
        option = typer.Option(help=field.description)
    else:
        kind = list[str] if field.annotation in _REPEATABLE else str
        has_default = not field.is_required() and field.default not in (None, ())
        default = f" [default: {field.default}]" if has_default else ""
        option = typer.Option(help=f"{field.description}{default}", metavar=metavar(field))
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _with_flags(model: type[BaseModel]) -> Callable[[Command], Command]:
    """Give a command a flag for each setting. Values stay text, for the settings model to parse and judge."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = [_flag(name, field) for name, field in model.model_fields.items()]
        vars(command)["__signature__"] = inspect.Signature([*own, *flags])
        return command

    return decorate


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Quantize dense and mixture-of-experts language models on a Ray cluster."""


@app.command()
@_with_flags(Settings)
def quantize(
    model: Model,
    out: Annotated[str, typer.Argument(help="A new or empty folder, or that of the job to resume.")],
    config: RecipeFile = None,
    **flags: Any,
) -> None:
    """Quantize MODEL into OUT. The same command again resumes."""
    with _failures_as_sentences("Interrupted; the same command resumes from the last committed layer."):
        with display.ProgressDisplay() as progress:
            summary = api.quantize(model, out, config=config, on_event=progress, **_given(flags))
        _print_lines(display.summary_lines(summary))


@app.command()
@_with_flags(Settings)
def plan(
    model: Model,
    out: Annotated[str | None, typer.Argument(help="If given, its folder and disk are checked too.")] = None,
    config: RecipeFile = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Show what quantize would do and need, from headers alone."""
    with _failures_as_sentences("Interrupted."):
        forecast = api.plan(model, out, config=config, **_given(flags))
        _print_result(asdict(forecast), display.forecast_lines(forecast), as_json)


@app.command()
def status(
    out: Annotated[str, typer.Argument(help="The job's output folder or URI.")], as_json: AsJson = False
) -> None:
    """Show the progress of a running, stopped or finished job."""
    with _failures_as_sentences("Interrupted."):
        found = api.status(out)
        _print_result(asdict(found), display.status_lines(found), as_json)


@app.command()
@_with_flags(VerifySettings)
def verify(
    out: Annotated[str, typer.Argument(help="An output of quantize or export: a folder, a URI or a hub id.")],
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Check every file of OUT against its recorded hash. With --vllm or --sglang, also serve it and check that."""
    with _failures_as_sentences("Interrupted."):
        found = api.verify(out, **_given(flags))
        _print_result(asdict(found), display.verification_lines(found), as_json)


@app.command("eval")
@_with_flags(EvalSettings)
def evaluate(
    model: Model,
    out: Annotated[str, typer.Argument(help="A checkpoint of it, by any tool, in a format that rayquant writes.")],
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Measure how far OUT is from MODEL: KL, perplexity, top-1 agreement, and each layer's error."""
    with _failures_as_sentences("Interrupted."):
        with display.ProgressDisplay(layer_lines=False) as progress:
            result = api.evaluate(model, out, on_event=progress, **_given(flags))
        fields = asdict(result)
        scores = fields.pop("scores")
        _print_result(scores | fields, display.evaluation_lines(result), as_json)


@app.command()
@_with_flags(ExportSettings)
def export(
    out: Annotated[str, typer.Argument(help="A quantized checkpoint: a folder, a URI or a hub id.")],
    new: Annotated[str, typer.Argument(help="A new or empty folder.")],
    **flags: Any,
) -> None:
    """Write the same codes in another format, or decoded. Refuses if that would change a weight."""
    with _failures_as_sentences("Interrupted."):
        result = api.export(out, new, **_given(flags))
        done = f"Wrote {result.out} in the {result.format} format, with {result.weight_bytes / 1e6:,.1f} MB of weights."
        _print_lines([*result.cautions, done])


@app.command()
@_with_flags(GenerateSettings)
def generate(
    out: Annotated[str, typer.Argument(help="A checkpoint: a folder, a URI or a hub id.")],
    prompt: Annotated[str, typer.Argument(help="The text to go on from, or the question to answer.")],
    **flags: Any,
) -> None:
    """Stream text from OUT, whose weights stay packed."""
    with _failures_as_sentences("Interrupted."):
        api.generate(out, prompt, on_text=_print_piece, **_given(flags))
        print()


def _print_result(fields: dict[str, Any], lines: list[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields))
    else:
        _print_lines(lines)


def _print_lines(lines: list[str]) -> None:
    print("\n".join(map(display.printable, lines)))


def _print_piece(text: str) -> None:
    print(display.printable(text, allowed="\n\t"), end="", flush=True)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


@contextmanager
def _failures_as_sentences(if_interrupted: str) -> Iterator[None]:
    try:
        yield
    except RayquantError as error:
        if os.environ.get("RAYQUANT_TRACEBACK"):
            raise
        print(f"Error: {display.printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print(if_interrupted, file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None


def main() -> None:
    # A summary has signs such as ±, which must not fail a finished job in an ASCII locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # With torch and transformers imported, full collections cost a command over a second, and so does the
    # interpreter's own end. Every command has closed what it opened by then.
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
    try:
        app(prog_name="rayquant")
    except SystemExit as end:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(end.code or 0))
