"""The one definition of every setting: flags, recipe keys, keyword arguments and their reference page."""

import difflib
import os
import reprlib
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from rayquant.calibration.sources import Sources
from rayquant.errors import RayquantError
from rayquant.kernels.quantizers.scheme import FIXED_SCHEMES, WEIGHT_ONLY_BITS
from rayquant.settings.limited_yaml import parse_yaml
from rayquant.settings.recipes import built_in_recipes, read_recipe
from rayquant.settings.rules import PRESETS, Bits, GroupSize, Rule, SchemeName, bits_of, check_scheme, from_digits

GROUP_SIZES = range(128, 0, -16)
FP8_FORMAT = "compressed-tensors-fp8"
IntegerFormat = Literal["compressed-tensors", "gptq", "gptq-v2", "awq", "awq-gemv", "awq-gemv-fast", "llm-awq"]
# The defaults that a method or a format changes.
_IMPLIED: dict[tuple[str, str], dict[str, Any]] = {
    ("format", FP8_FORMAT): {"method": "rtn", "bits": 8, "group_size": -1},
    ("format", "paroquant"): {"method": "paroquant", "asymmetric": True},
    ("method", "paroquant"): {"format": "paroquant", "asymmetric": True},
    ("format", "qqq"): {"method": "qqq"},
    ("method", "qqq"): {"format": "qqq"},
}
_IMPLIED |= {("scheme", name): {"bits": bits_of(name)} for name in (*WEIGHT_ONLY_BITS, *FIXED_SCHEMES)}
_PAIRED_METHODS = ("refined", "tuned", "paroquant", "qqq")
_FORMATS_OF = {"paroquant": ("paroquant",), "qqq": ("qqq", "compressed-tensors")}
_CHECKPOINT_REVISION = "The branch, tag or commit of a checkpoint on the hub. By default main."
_MAX_SECONDS = 10**9
_MAX_EXPERTS = 10**6
_LONGEST_NAME_SHOWN = 100
_DATA_SIZES = ("samples", "tokens", "tokens_per_expert")


def _in_small_letters(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _from_path(value: Any) -> Any:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(path, str) and "\0" in path:
        raise ValueError("a path cannot hold a null character")
    return path


def _from_yaml(value: Any) -> Any:
    return parse_yaml(value) if isinstance(value, str) else value or ()


def _from_percent(value: Any) -> Any:
    if not (isinstance(value, str) and value.endswith("%")):
        return value
    share = float(value.removesuffix("%")) / 100
    if not 0 <= share < 1:
        raise ValueError("a share should be at least 0% and under 100%")
    return share


def _from_top_k(value: Any) -> Any:
    top_k = from_digits(value)
    if top_k not in (None, "all") and not (type(top_k) is int and 0 < top_k <= _MAX_EXPERTS):
        raise ValueError("it should be a number of experts, or 'all'")
    return top_k


def _from_names(value: Any) -> Any:
    """One name or several, whose order is no part of a job's identity."""
    names = [value] if isinstance(value, str) else value or ()
    return sorted(set(map(str, names))) if isinstance(names, list | tuple | set) else names


Engine = Literal["vllm", "sglang", "transformers", "rayquant"]
EmbeddingOrHeadBits = Annotated[Literal[4, 8] | None, BeforeValidator(from_digits)]
DeviceType = Literal["cpu", "cuda", "xpu", "npu"]
Revision = Annotated[str | None, Field(min_length=1, max_length=255)]
Location = Annotated[str | None, Field(max_length=4096), BeforeValidator(_from_path)]


class ClusterSettings(BaseModel):
    """Where work runs. None of these is part of a job's identity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    address: str | None = Field(
        None, description="Join the Ray cluster at this address. By default a private one starts on loopback."
    )
    workers: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Actors. By default one for each GPU, or else as many as the CPUs have room for.",
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads for each actor. By default this machine's cores, up to 8."
    )
    memory_budget: float | None = Field(
        None,
        gt=0,
        le=10**6,
        description="GiB that an actor may spend on activations and expert groups. "
        "By default 4 on a CPU, and 85% of a GPU's memory.",
    )
    device: DeviceType | None = Field(None, description="By default the accelerators that the cluster has now, if any.")
    expert_workers: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Set this many of the actors aside for experts. By default all actors share all work.",
    )
    dense_resource: str | None = Field(
        None, description="Put the actors that are not set aside only on nodes with this Ray resource."
    )
    expert_resource: str | None = Field(None, description="Put those for experts only on nodes with this Ray resource.")
    wait_for_nodes: float = Field(
        0, ge=0, le=_MAX_SECONDS, description="Seconds to wait for an autoscaler to add the nodes that the actors need."
    )
    actor_timeout: float = Field(
        120, gt=0, le=_MAX_SECONDS, description="Seconds of silence after which an actor is replaced."
    )
    task_timeout: float = Field(
        14400, gt=0, le=_MAX_SECONDS, description="Seconds after which a task is taken to hang, and is redone."
    )
    object_store: float | None = Field(
        None,
        ge=0.08,
        le=10**6,
        description="GiB for a private Ray's object store. "
        "By default 30% of the available memory, or half of it with GPUs.",
    )
    spill_dir: Location = Field(
        None,
        description="Where a private Ray spills, into a folder of its own that goes with it. "
        "By default the temporary folder.",
    )
    download: bool | None = Field(
        None,
        description="Fetch a hub model to the cache, instead of reading ranges of it as they are needed. "
        "By default only for a private Ray, and never if it would fill half of the free disk.",
    )
    trust_remote_code: bool = Field(
        False, description="Run the Python code that comes with a model or tokenizer, here and on every actor."
    )

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if self.workers and (self.expert_workers or 0) >= self.workers:
            raise ValueError("expert_workers should leave at least one of the workers for dense work")
        if self.expert_resource and not self.expert_workers:
            raise ValueError("expert_resource needs expert_workers")
        return self


class ResultSettings(BaseModel):
    """What decides the checkpoint. A job resumes only if these are unchanged."""

    model_config = ClusterSettings.model_config

    method: Literal["refined", "tuned", "gptq", "awq", "rtn", "paroquant", "qqq"] = Field(
        "refined", description="How codes are chosen."
    )
    scheme: SchemeName = Field(
        None,
        description="What weights and activations are rounded to, in any letter case. By default W4A16. "
        "All but W4A16 and W8A16 also fix the group size, the symmetry and the format.",
    )
    kv_cache: Annotated[Literal["fp8"] | None, BeforeValidator(_in_small_letters)] = Field(
        None, description="Also calibrate scales for keys and values, with which the engines keep their cache in FP8."
    )
    bits: Bits = Field(4, description="Bits for each weight.")
    group_size: GroupSize = Field(
        None,
        description="Columns that share a scale, or -1 for a whole row. "
        "By default the largest of 128, 64, 32 that fits.",
    )
    asymmetric: bool = Field(False, description="Give each group a zero point of its own. The default for paroquant.")
    format: Literal[IntegerFormat, "compressed-tensors-fp8", "paroquant", "qqq"] = Field(
        "compressed-tensors",
        description="The checkpoint format. FP8 has a scale for each row, and defaults to rtn. "
        "The methods paroquant and qqq default to their own.",
    )
    adapter_rank: int = Field(
        0, ge=0, le=512, description="Also write a LoRA adapter of this rank that corrects the rounding (EoRA)."
    )
    krot: int = Field(8, ge=1, le=64, description="Rounds of pairwise rotations in the paroquant format.")
    train: bool = Field(
        False, description="End each layer by training its scales and codes, as tuned does, after paroquant or qqq."
    )
    rules: Annotated[tuple[Rule, ...], BeforeValidator(_from_yaml)] = Field(
        (), max_length=1000, description="Settings for some modules, as a YAML list. The first that matches applies."
    )
    preset: Literal["experts-only", "attention-8bit", "keep-attention"] | None = Field(
        None, description="Ready-made rules, which come after your own."
    )
    engine: Annotated[tuple[Engine, ...], BeforeValidator(_from_names)] = Field(
        (),
        description="An engine that must load the output; repeat it for several. Others are then not provided for. "
        "By default the output is made for vLLM and SGLang, and what either would load wrongly is refused.",
    )
    extra_layers: Literal["float", "rtn"] = Field(
        "float",
        description="Leave unquantized, or round to nearest, the layers that transformers ignores, such as MTP's.",
    )
    head_bits: EmbeddingOrHeadBits = Field(
        None, description="Quantize the output head, by RTN. By default it stays unquantized."
    )
    embedding_bits: EmbeddingOrHeadBits = Field(
        None, description="Quantize the input embedding, by RTN. By default it stays unquantized."
    )
    tensor_parallel: int = Field(
        1,
        ge=1,
        le=1024,
        description="Choose a group size that fits each rank's slice on this many GPUs, "
        "and widen the MLPs with zero channels if none does, or if SGLang needs it and no group size is given.",
    )
    clip: bool = Field(True, description="Whether awq searches for a clipping of each group.")
    weight_term: bool = Field(True, description="Whether awq also tries scales that depend on the weights' sizes.")
    samples: int | None = Field(
        None,
        ge=1,
        le=10**9,
        description="The most calibration rows to use. By default 128 from a file, or 32 self-sampled.",
    )
    tokens: int | None = Field(
        None, ge=1, le=10**11, description="Instead of samples: as many rows as give this many tokens."
    )
    tokens_per_expert: int | None = Field(
        None,
        ge=1,
        le=10**9,
        description="Instead of samples: as many rows as give each expert this many tokens on average.",
    )
    seq_len: int | None = Field(
        None,
        ge=2,
        le=10**8,
        description="The most tokens in a row; longer rows are split. "
        "By default 2048 for text, 512 when self-sampled, and the model's context length for rows of input_ids.",
    )
    column: str | None = Field(None, description="The field to read, for sources that name none.")
    shuffle: bool = Field(False, description="Take rows in an order that is drawn from the seed.")
    pack: bool = Field(False, description="Join rows, and cut them to exactly seq_len.")
    separator: str | None = Field(None, description="The text between packed rows. By default the tokenizer's EOS.")
    added_tokens: int | None = Field(
        None,
        ge=0,
        le=10**9,
        description="Tokens that the model writes itself, beside the calibration rows, if it fits one actor. "
        "By default none, and for tuned as many as the rows have, up to 32,768.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="For shuffling, self-sampling and training.")
    damping: float = Field(
        0.1,
        ge=0,
        le=1000,
        description="The share of its own diagonal that is added to a Hessian before GPTQ factorises it.",
    )
    min_expert_tokens: Annotated[float, BeforeValidator(_from_percent)] = Field(
        32,
        ge=0,
        le=10**11,
        description="An expert that gets fewer calibration tokens is starved. "
        "A count, or a share of all tokens such as 0.5% or 0.005.",
    )
    starved_experts: Literal["round", "float", "fail"] = Field(
        "round",
        description="Round a starved expert (to nearest under gptq and awq), leave it float, or end the job. "
        "Only GPTQModel loads a mix, in the gptq format.",
    )
    calibration_top_k: Annotated[int | str | None, BeforeValidator(_from_top_k)] = Field(
        None,
        description="Calibrate this many experts on each token, or 'all'. By default those that the model chooses. "
        "The activations passed on keep the model's own routing.",
    )
    max_expert_tokens: int = Field(
        32768,
        ge=1,
        lt=2**63,
        description="An expert that gets more calibration tokens is solved on an even sample of this many.",
    )
    rounding: bool = Field(
        True,
        description="Switched off, only the method's transforms are applied, and the weights are written as floats.",
    )

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        return *self.rules, *PRESETS.get(self.preset or "", ())

    @property
    def always_calibrates(self) -> bool:
        """An adapter needs Hessians, and static scales need activations, even where the method needs no data."""
        has_input_scales = "NVFP4" in (self.scheme, *(rule.scheme for rule in self.rules))
        return bool(self.adapter_rank or self.kv_cache or has_input_scales)

    @model_validator(mode="before")
    @classmethod
    def _follow_choices(cls, given: dict[str, Any]) -> dict[str, Any]:
        implied = (_IMPLIED.get((name, str(given.get(name))), {}) for name in ("method", "format"))
        by_scheme = _IMPLIED.get(("scheme", str(given.get("scheme")).upper()), {})
        return {name: value for defaults in (*implied, by_scheme) for name, value in defaults.items()} | given

    @model_validator(mode="after")
    def _check_schemes(self) -> Self:
        check_scheme(self.scheme, self.bits, self.group_size, self.asymmetric)
        for name in filter(None, (self.scheme, *(rule.scheme for rule in self.rules))):
            if name in WEIGHT_ONLY_BITS:
                if self.format in (FP8_FORMAT, "qqq"):
                    raise ValueError(f"the {self.format} format does not hold {name}")
            elif self.format != "compressed-tensors":
                raise ValueError(f"{name} is written only in the compressed-tensors format, not {self.format}")
            elif self.adapter_rank:
                raise ValueError(f"an adapter corrects only weights that are packed integers, which {name}'s are not")
        if self.kv_cache and not self.format.startswith("compressed-tensors"):
            raise ValueError(f"kv_cache is written only in the compressed-tensors format, not {self.format}")
        if self.scheme and self.method == "qqq":
            raise ValueError(f"qqq gives W4A8, not {self.scheme}")
        return self

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        sizes = [name for name in _DATA_SIZES if getattr(self, name)]
        if len(sizes) > 1:
            raise ValueError(f"give only one of {' and '.join(sizes)}")
        if self.format not in (formats := _FORMATS_OF.get(self.method, (self.format,))):
            raise ValueError(f"{self.method} is written only in the {' or '.join(formats)} format, not {self.format}")
        if self.method == "qqq" and (self.bits != 4 or self.asymmetric):
            raise ValueError("qqq has symmetric 4-bit weights, so bits and asymmetric cannot be set")
        if self.train and self.method not in _PAIRED_METHODS:
            raise ValueError(f"training needs both models' activations, which {self.method} does not carry")
        if self.adapter_rank and (self.format == FP8_FORMAT or not self.rounding):
            raise ValueError("an adapter corrects only weights that are rounded to integers")
        if self.bits != 4 and ("awq" in self.format or self.format in _FORMATS_OF):
            raise ValueError(f"the {self.format} format holds only 4 bits, not {self.bits}")
        return self


class Settings(ClusterSettings, ResultSettings):
    """Everything that `rayquant quantize` takes."""

    revision: Revision = Field(
        None,
        description="The branch, tag or commit of a model on the hub. By default main. "
        "A job stays at the commit that it began with.",
    )
    calibration: Sources = Field(
        (),
        description="A file, a folder or a hub data set of text, chats or input_ids; repeat it to mix several. "
        "By default a model that fits one actor samples its own text.",
    )
    eval_text: Sources = Field((), description="Data to take the held-out rows from. By default they are spare rows.")
    max_check_error: float = Field(
        1.0, gt=0, description="Stop, resumably, if the held-out rows' hidden states are off by more than this share."
    )
    max_check_kl: float = Field(
        1.0, gt=0, description="Stop, resumably, if the final KL on the held-out rows is above this."
    )
    work_dir: Location = Field(
        None, description="Where committed layers wait until the job ends. By default a hidden folder in OUT."
    )
    stop_after_layer: int | None = Field(
        None, ge=0, description="Stop once this layer, counted from 0, is committed. Run the command again to go on."
    )
    pilot: int | None = Field(
        None, ge=1, description="Do only this many more layers, and estimate the whole job's time. They are kept."
    )
    save_every: float | None = Field(
        None,
        ge=0,
        description="Seconds between saves of the activations. A resume replays the layers since the last. "
        "By default 10 to 600, by their size.",
    )
    trace: Location = Field(
        None, description="Write a timeline of this run's tasks, for Perfetto, to this file outside OUT."
    )
    shard_size: int = Field(5000, ge=1, description="The most megabytes in one of the output's weight files.")


class EvalSettings(ClusterSettings):
    """Everything that `rayquant eval` takes."""

    text: Sources = Field(min_length=1, description="The data to score on.")
    revision: Revision = Field(None, description="The branch, tag or commit of MODEL on the hub. By default main.")
    samples: int = Field(8, ge=1, le=10**9, description="The most rows to score.")
    seq_len: int | None = Field(None, ge=2, le=10**8, description="The most tokens in a row. By default 512.")


class ExportSettings(BaseModel):
    """Everything that `rayquant export` takes."""

    model_config = ClusterSettings.model_config

    format: Literal[IntegerFormat, "modelopt", "w4afp8", "dense"] = Field(
        description="The format to write, or dense for decoded floats."
    )
    engine: Annotated[tuple[Engine, ...], BeforeValidator(_from_names)] = Field(
        (), description=Settings.model_fields["engine"].description
    )
    revision: Revision = Field(None, description=_CHECKPOINT_REVISION)
    shard_size: int = Settings.model_fields["shard_size"]  # type: ignore[assignment]
    trust_remote_code: bool = Settings.model_fields["trust_remote_code"]  # type: ignore[assignment]


class VerifySettings(BaseModel):
    """Everything that `rayquant verify` takes."""

    model_config = ClusterSettings.model_config

    vllm: Location = Field(None, description="The Python of a virtualenv with vLLM, to serve OUT in and check.")
    sglang: Location = Field(None, description="The Python of a virtualenv with SGLang, to serve OUT in and check.")
    text: Sources = Field((), description="Data to check with. By default the rows that the job stored.")
    tensor_parallel: int | None = Field(None, ge=1, le=1024, description="The GPUs to serve on. By default the job's.")
    engine_args: str = Field("", description="More arguments for the engine's server, quoted as for a shell.")
    tolerance: float = Field(0.2, gt=0, description="The largest mean difference of log-probabilities, in nats.")
    timeout: float = Field(3600, gt=0, le=_MAX_SECONDS, description="The seconds that the engine has to start.")
    trust_remote_code: bool = Settings.model_fields["trust_remote_code"]  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.vllm and self.sglang:
            raise ValueError("give vllm or sglang, not both")
        if not (self.vllm or self.sglang) and self.model_fields_set - {"vllm", "sglang"}:
            raise ValueError("they are for serving, which needs vllm or sglang")
        shlex.split(self.engine_args)
        return self


def _dtype_name(value: Any) -> Any:
    return value if value is None else str(value).removeprefix("torch.")


class LoadSettings(BaseModel):
    """Everything that `rayquant.load` takes."""

    model_config = ClusterSettings.model_config

    device: DeviceType | None = Field(None, description="By default the accelerator, if there is one.")
    dtype: Annotated[Literal["bfloat16", "float16", "float32"] | None, BeforeValidator(_dtype_name)] = Field(
        None,
        description="Of the activations and the float weights. "
        "By default the model's own, but bfloat16 for float16 on a CPU.",
    )
    adapter: Location = Field(
        None, description="A folder with a PEFT LoRA adapter to apply in place of the checkpoint's own."
    )
    revision: Revision = Field(None, description=_CHECKPOINT_REVISION)
    trust_remote_code: bool = Settings.model_fields["trust_remote_code"]  # type: ignore[assignment]


class GenerateSettings(LoadSettings):
    """Everything that `rayquant generate` takes."""

    max_tokens: int = Field(128, ge=1, le=10**9, description="The most tokens to write.")
    temperature: float = Field(0, ge=0, description="0 always takes the likeliest token.")
    seed: int = Field(0, ge=0, lt=2**32, description="For a temperature above 0.")
    chat: bool | None = Field(None, description="Put the prompt in the chat template. By default if there is one.")


def parse[Model: BaseModel](
    model: type[Model], given: dict[str, Any], recipe: str | os.PathLike[str] | None = None
) -> Model:
    """Settings from a recipe, overridden by those that are `given`."""
    values = _overridden(recipe_values(recipe) if recipe else {}, given)
    if unknown := values.keys() - model.model_fields.keys():
        raise _unknown("setting", min(unknown), model)
    try:
        return model(**values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        place = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden" and place.startswith("rules"):
            raise _unknown("key of a rule called", str(problem["loc"][-1]), Rule) from None
        if problem["type"] == "missing":
            raise RayquantError(f"The setting {place} is required.") from None
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        subject = f"{place} cannot be {reprlib.repr(problem['input'])}" if place else "The settings conflict"
        raise RayquantError(f"{subject}: {reason}.") from None


def recipe_values(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """With those of the built-in recipe that it `extends`."""
    values = read_recipe(recipe)
    if "extends" not in values:
        return values
    base = values.pop("extends")
    built_in = built_in_recipes()
    if not isinstance(base, str) or base not in built_in:
        raise RayquantError(f"The recipe {recipe} can extend only a built-in one: {', '.join(built_in)}.")
    return _overridden(recipe_values(built_in[base]), values)


def _overridden(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    replaced = {*_replaced_by(given), *(_DATA_SIZES if given.keys() & set(_DATA_SIZES) else ())}
    return {name: value for name, value in values.items() if name not in replaced} | given


def _replaced_by(given: dict[str, Any]) -> tuple[str, ...]:
    """A scheme takes the place of a recipe's bits and so on, and bits take the place of its scheme."""
    if not given.get("scheme"):
        return ("scheme",) if "bits" in given else ()
    is_fixed = str(given["scheme"]).upper() in FIXED_SCHEMES
    return ("bits", "group_size", "asymmetric", "format") if is_fixed else ("bits",)


def _unknown(kind: str, name: str, model: type[BaseModel]) -> RayquantError:
    name = name[:_LONGEST_NAME_SHOWN]
    nearest = difflib.get_close_matches(name, model.model_fields, n=1, cutoff=0)[0]
    return RayquantError(f"There is no {kind} {name!r}; the nearest is {nearest!r}.")
