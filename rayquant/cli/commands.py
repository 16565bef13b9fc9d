"""The command line. Its flags are made from the settings' own definitions."""

import gc
import inspect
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

from rayquant import __version__, api
from rayquant.calibration.sources import DataSource
from rayquant.errors import RayquantError
from rayquant.settings import Engine, EvalSettings, ExportSettings, GenerateSettings, Settings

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


def _with_flags(model: type[BaseModel]) -> Callable[[Command], Command]:
    """Give a command a flag for each setting. Values stay text, for the settings model to parse and judge."""

    def flag(name: str, field: FieldInfo) -> inspect.Parameter:
        is_switch = field.annotation in (bool, bool | None)
        default = (
            "" if field.default in (None, ()) or field.is_required() or is_switch else f" [default: {field.default}]"
        )
        option = typer.Option(help=f"{field.description}{default}", metavar=None if is_switch else metavar(field))
        kind: Any = bool if is_switch else list[str] if field.annotation in _REPEATABLE else str
        annotation: Any = Annotated[kind | None, option]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = [flag(name, field) for name, field in model.model_fields.items()]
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
    from rayquant.cli.display import ProgressDisplay, printable, summary_lines

    with _failures_as_sentences("Interrupted; the same command resumes from the last committed layer."):
        with ProgressDisplay() as display:
            summary = api.quantize(model, out, config=config, on_event=display, **_given(flags))
        print("\n".join(map(printable, summary_lines(summary))))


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
    from rayquant.cli.display import forecast_lines, printable

    with _failures_as_sentences("Interrupted."):
        forecast = api.plan(model, out, config=config, **_given(flags))
        print(json.dumps(asdict(forecast)) if as_json else "\n".join(map(printable, forecast_lines(forecast))))


@app.command()
def status(
    out: Annotated[str, typer.Argument(help="The job's output folder or URI.")], as_json: AsJson = False
) -> None:
    """Show the progress of a running, stopped or finished job."""
    from rayquant.cli.display import printable, status_lines

    with _failures_as_sentences("Interrupted."):
        found = api.status(out)
        print(json.dumps(asdict(found)) if as_json else "\n".join(map(printable, status_lines(found))))


@app.command()
def verify(
    out: Annotated[str, typer.Argument(help="An output of quantize or export: a folder, a URI or a hub id.")],
    as_json: AsJson = False,
) -> None:
    """Check every file of OUT against the hash that was recorded when it was written."""
    from rayquant.cli.display import printable, verification_lines

    with _failures_as_sentences("Interrupted."):
        found = api.verify(out)
        print(json.dumps(asdict(found)) if as_json else "\n".join(map(printable, verification_lines(found))))


@app.command("eval")
@_with_flags(EvalSettings)
def evaluate(
    model: Model,
    out: Annotated[str, typer.Argument(help="A checkpoint of it, by any tool, in a format that rayquant writes.")],
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Measure how far OUT is from MODEL: KL, perplexity, top-1 agreement, and each layer's error."""
    from rayquant.cli.display import ProgressDisplay, evaluation_lines

    with _failures_as_sentences("Interrupted."):
        with ProgressDisplay(layer_lines=False) as display:
            result = api.evaluate(model, out, on_event=display, **_given(flags))
        fields = asdict(result)
        print(json.dumps(fields.pop("scores") | fields) if as_json else "\n".join(evaluation_lines(result)))


@app.command()
@_with_flags(ExportSettings)
def export(
    out: Annotated[str, typer.Argument(help="A quantized checkpoint: a folder, a URI or a hub id.")],
    new: Annotated[str, typer.Argument(help="A new or empty folder.")],
    **flags: Any,
) -> None:
    """Write the same codes in another format, or decoded. Refuses if that would change a weight."""
    from rayquant.cli.display import printable

    with _failures_as_sentences("Interrupted."):
        result = api.export(out, new, **_given(flags))
        done = f"Wrote {result.out} in the {result.format} format, with {result.weight_bytes / 1e6:,.1f} MB of weights."
        print("\n".join(map(printable, (*result.cautions, done))))


@app.command()
@_with_flags(GenerateSettings)
def generate(
    out: Annotated[str, typer.Argument(help="A checkpoint: a folder, a URI or a hub id.")],
    prompt: Annotated[str, typer.Argument(help="The text to go on from, or the question to answer.")],
    **flags: Any,
) -> None:
    """Stream text from OUT, whose weights stay packed."""
    from rayquant.cli.display import printable

    with _failures_as_sentences("Interrupted."):
        api.generate(
            out, prompt, on_text=lambda text: print(printable(text, "\n\t"), end="", flush=True), **_given(flags)
        )
        print()


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


@contextmanager
def _failures_as_sentences(if_interrupted: str) -> Iterator[None]:
    from rayquant.cli.display import printable

    try:
        yield
    except RayquantError as error:
        if os.environ.get("RAYQUANT_TRACEBACK"):
            raise
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print(if_interrupted, file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None


def main() -> None:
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
