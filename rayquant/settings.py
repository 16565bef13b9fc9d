"""The one definition of every setting: flags, recipe keys, keyword arguments and their reference page."""

import difflib
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from rayquant.errors import RayquantError, first_line

GROUP_SIZES = range(128, 0, -16)


def _from_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _from_digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.removeprefix("-").isdecimal() else value


def _from_percent(value: Any) -> Any:
    if not (isinstance(value, str) and value.endswith("%")):
        return value
    if not 0 <= (share := float(value.removesuffix("%")) / 100) < 1:
        raise ValueError("a share should be at least 0% and under 100%")
    return share


Location = Annotated[str | None, BeforeValidator(_from_path)]


class ClusterSettings(BaseModel):
    """Where work runs. None of these is part of a job's identity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    address: str | None = Field(
        None, description="Join the Ray cluster at this address. By default a private one starts on loopback."
    )
    workers: int | None = Field(
        None, ge=1, description="Actors. By default one for each GPU, or else as many as the CPUs have room for."
    )
    threads: int | None = Field(
        None, ge=1, description="CPU threads for each actor. By default this machine's cores, up to 8."
    )
    memory_budget: float | None = Field(
        None,
        gt=0,
        description="GiB that an actor may spend on activations and expert groups. "
        "By default 4 on a CPU, and 60% of a GPU's memory.",
    )


class ResultSettings(BaseModel):
    """What decides the checkpoint. A job resumes only if these are unchanged."""

    model_config = ClusterSettings.model_config

    method: Literal["refined", "tuned", "gptq", "awq", "rtn"] = Field("refined", description="How codes are chosen.")
    bits: Annotated[Literal[2, 3, 4, 8], BeforeValidator(_from_digits)] = Field(4, description="Bits for each weight.")
    group_size: Annotated[Literal[16, 32, 48, 64, 80, 96, 112, 128, -1] | None, BeforeValidator(_from_digits)] = Field(
        None,
        description="Columns that share a scale, or -1 for a whole row. "
        "By default the largest of 128, 64, 32 that fits.",
    )
    asymmetric: bool = Field(False, description="Give each group a zero point of its own.")
    format: Literal["compressed-tensors", "awq", "gptq"] = Field(
        "compressed-tensors", description="The checkpoint format, which any method can write."
    )
    samples: int | None = Field(
        None, ge=1, description="The most calibration rows to use. By default 128 from a file, or 32 self-sampled."
    )
    seq_len: int | None = Field(
        None,
        ge=2,
        description="The most tokens in a row; longer rows are split. "
        "By default 2048 for text, 512 when self-sampled, and the model's context length for rows of input_ids.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="For self-sampling and training.")
    damping: float = Field(
        0.1, ge=0, description="The share of its own diagonal that is added to a Gram matrix before GPTQ factorises it."
    )
    min_expert_tokens: Annotated[float, BeforeValidator(_from_percent)] = Field(
        32,
        ge=0,
        description="An expert that gets fewer calibration tokens is rounded plainly by gptq and awq. "
        "A count, or a share of all tokens such as 0.5% or 0.005.",
    )
    max_expert_tokens: int = Field(
        32768, ge=1, description="An expert that gets more calibration tokens is solved on an even sample of this many."
    )
    rounding: bool = Field(
        True,
        description="Switched off, only the method's transforms are applied, and the weights are written as floats.",
    )

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.format == "awq" and self.bits != 4:
            raise ValueError(f"the awq format holds only 4 bits, not {self.bits}")
        return self


class Settings(ClusterSettings, ResultSettings):
    """Everything that `rayquant quantize` takes."""

    calibration: Location = Field(
        None,
        description="Plain text, or JSON Lines with a text or input_ids field. "
        "By default a model that fits one actor samples its own text.",
    )
    eval_text: Location = Field(None, description="A file to take the check rows from. By default they are spare rows.")
    max_check_error: float = Field(
        1.0, gt=0, description="Stop, resumably, if the check rows' hidden states are off by more than this share."
    )
    work_dir: Location = Field(
        None, description="Where committed layers wait until the job ends. By default a hidden folder in OUT."
    )
    stop_after_layer: int | None = Field(
        None, ge=0, description="Stop once this layer, counted from 0, is committed. Run the command again to go on."
    )
    save_every: float = Field(
        600, ge=0, description="Seconds between saves of the activations. A resume replays the layers since the last."
    )
    shard_size: int = Field(5000, ge=1, description="The most megabytes in one of the output's weight files.")


class EvalSettings(ClusterSettings):
    """Everything that `rayquant eval` takes."""

    text: Annotated[str, BeforeValidator(_from_path)] = Field(description="Plain text or JSON Lines to score on.")
    samples: int = Field(8, ge=1, description="The most rows to score.")
    seq_len: int | None = Field(None, ge=2, description="The most tokens in a row. By default 512.")


Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], given: dict[str, Any], recipe: str | os.PathLike[str] | None = None) -> Model:
    """Settings from a recipe file, overridden by those that are `given`."""
    values = (_read_recipe(Path(recipe)) if recipe else {}) | given
    for name in sorted(values.keys() - model.model_fields.keys()):
        nearest = difflib.get_close_matches(name, model.model_fields, n=1, cutoff=0)[0]
        raise RayquantError(f"There is no setting {name!r}; the nearest is {nearest!r}.")
    try:
        return model(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "missing":
            raise RayquantError(f"The setting {problem['loc'][0]} is required.") from None
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        subject = f"{problem['loc'][0]} cannot be {problem['input']!r}" if problem["loc"] else "The settings conflict"
        raise RayquantError(f"{subject}: {reason}.") from None


def _read_recipe(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise RayquantError(f"The recipe {path} cannot be read ({error.strerror}).") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RayquantError(f"The recipe {path} is not valid YAML at line {line} ({error.problem}).") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise RayquantError(f"The recipe {path} is not valid YAML ({first_line(error)}).") from None
    if not isinstance(content, dict | None):
        raise RayquantError(f"The recipe {path} should be a mapping of settings, such as 'bits: 4'.")
    return {str(key).replace("-", "_"): value for key, value in (content or {}).items()}
