"""What is known of each engine, and the command that serves a checkpoint in the folder OUT there."""

from dataclasses import dataclass

from rayquant.events import Verdict
from rayquant.formats import adapter
from rayquant.formats.engines import GPTQMODEL, SGLANG, TRANSFORMERS, VLLM, engine_verdicts
from rayquant.formats.engines.families import family_of
from rayquant.reporting.subject import Subject

_ADAPTER_NAME = "eora"
_ADAPTER_PATH = f"OUT/{adapter.FOLDER}"
_VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Usage:
    engine: str
    language: str
    code: str
    adapter_note: str = ""
    """What else to know if there is an adapter."""


def verdicts(subject: Subject) -> dict[str, Verdict]:
    found = engine_verdicts(subject.output)
    return {engine: verdict for engine, verdict in found.items() if subject.output or engine != GPTQMODEL}


def usages(subject: Subject, tensor_parallel: int) -> list[Usage]:
    """For each engine that is not known to fail."""
    possible = {engine for engine, verdict in verdicts(subject).items() if verdict.status != "will not load"}
    every = [
        _vllm(subject, tensor_parallel),
        _sglang(subject, tensor_parallel),
        _transformers(subject),
        _gptqmodel(subject),
    ]
    own = Usage("rayquant", "sh", _command(subject, 'rayquant generate OUT "The capital of France is"'))
    return [*(usage for usage in every if usage.engine in possible), own]


def _vllm(subject: Subject, tensor_parallel: int) -> Usage:
    output = subject.output
    words = ["vllm serve OUT"]
    if tensor_parallel > 1:
        words.append(f"--tensor-parallel-size {tensor_parallel}")
    if output and output.has_int8_inputs:
        words = ["VLLM_STRICT_QUANT_SCHEME=1", *words, "--linear-backend humming"]
    if rank := subject.adapter_rank:
        most = next((allowed for allowed in _VLLM_LORA_RANKS if allowed >= rank), rank)
        words.append(f"--enable-lora --lora-modules {_ADAPTER_NAME}={_ADAPTER_PATH} --max-lora-rank {most}")
        if output and output.expert_schemes and family_of(output.family).stacks_expert_adapters:
            words.append("--enable-mixed-moe-lora-format")
    note = f"Requests get the adapter only if they name {_ADAPTER_NAME} as their model."
    return Usage(VLLM, "sh", _command(subject, *words), note)


def _sglang(subject: Subject, tensor_parallel: int) -> Usage:
    words = ["python -m sglang.launch_server --model-path OUT"]
    if tensor_parallel > 1:
        words.append(f"--tp-size {tensor_parallel}")
    if subject.adapter_rank:
        words.append(f"--lora-paths {_ADAPTER_NAME}={_ADAPTER_PATH}")
    return Usage(SGLANG, "sh", _command(subject, *words), f"Requests must name the adapter, {_ADAPTER_NAME}.")


def _transformers(subject: Subject) -> Usage:
    auto_class = "AutoModelForImageTextToText" if subject.is_multimodal else "AutoModelForCausalLM"
    code = f"from transformers import {auto_class}\n\n{_call(subject, f'{auto_class}.from_pretrained')}"
    return Usage(TRANSFORMERS, "python", code, "This loads the weights without the adapter.")


def _gptqmodel(subject: Subject) -> Usage:
    imports = "from gptqmodel import GPTQModel\n"
    arguments = []
    if rank := subject.adapter_rank:
        imports += "from gptqmodel.adapter.adapter import Lora\n"
        arguments.append(f'adapter=Lora(rank={rank}, path="{_ADAPTER_PATH}")')
    return Usage(GPTQMODEL, "python", f"{imports}\n{_call(subject, 'GPTQModel.load', *arguments)}")


def _command(subject: Subject, *words: str) -> str:
    return " ".join([*words, "--trust-remote-code"] if subject.needs_remote_code else words)


def _call(subject: Subject, function: str, *arguments: str) -> str:
    trust = ["trust_remote_code=True"] if subject.needs_remote_code else []
    return f"""model = {function}({", ".join(['"OUT"', *arguments, *trust])})"""
