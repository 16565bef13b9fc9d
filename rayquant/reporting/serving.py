"""How to serve a checkpoint in the folder OUT, with each engine that loads it."""

from dataclasses import dataclass

from rayquant.formats import adapter
from rayquant.formats.engines import GPTQMODEL, SGLANG, TRANSFORMERS, VLLM, verdicts
from rayquant.reporting.subject import Subject

_ADAPTER_NAME, _ADAPTER_PATH = "eora", f"OUT/{adapter.FOLDER}"
_VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Usage:
    engine: str
    language: str
    code: str
    adapter_note: str
    """What else to know if there is an adapter."""


def refusals(subject: Subject) -> dict[str, str]:
    """For each engine that does not load it, why."""
    limits = verdicts(subject.output) if subject.output else {}
    return {engine: limit.reason for engine, limit in limits.items() if limit}


def usages(subject: Subject, tensor_parallel: int) -> list[Usage]:
    every = [_vllm(subject, tensor_parallel), _sglang(subject, tensor_parallel), _transformers(subject)]
    every += [_gptqmodel(subject)] if subject.output else []
    own = _command(subject, 'rayquant generate OUT "The capital of France is"')
    refused = refusals(subject)
    return [*(one for one in every if one.engine not in refused), Usage("rayquant", "sh", own, "")]


def _vllm(subject: Subject, tensor_parallel: int) -> Usage:
    words, output = ["vllm serve OUT"], subject.output
    words += [f"--tensor-parallel-size {tensor_parallel}"] if tensor_parallel > 1 else []
    if output and output.uses(lambda scheme: scheme.int8_inputs):
        words = ["VLLM_STRICT_QUANT_SCHEME=1", *words, "--linear-backend humming"]
    if rank := subject.adapter_rank:
        most = next((allowed for allowed in _VLLM_LORA_RANKS if allowed >= rank), rank)
        words.append(f"--enable-lora --lora-modules {_ADAPTER_NAME}={_ADAPTER_PATH} --max-lora-rank {most}")
    note = f"Requests get the adapter only if they name {_ADAPTER_NAME} as their model."
    return Usage(VLLM, "sh", _command(subject, *words), note)


def _sglang(subject: Subject, tensor_parallel: int) -> Usage:
    words = ["python -m sglang.launch_server --model-path OUT"]
    words += [f"--tp-size {tensor_parallel}"] if tensor_parallel > 1 else []
    words += [f"--lora-paths {_ADAPTER_NAME}={_ADAPTER_PATH}"] if subject.adapter_rank else []
    return Usage(SGLANG, "sh", _command(subject, *words), f"Requests must name the adapter, {_ADAPTER_NAME}.")


def _transformers(subject: Subject) -> Usage:
    call = _call(subject, "AutoModelForCausalLM.from_pretrained")
    code = f"from transformers import AutoModelForCausalLM\n\n{call}"
    return Usage(TRANSFORMERS, "python", code, "This loads the weights without the adapter.")


def _gptqmodel(subject: Subject) -> Usage:
    imports, arguments = "from gptqmodel import GPTQModel\n", []
    if rank := subject.adapter_rank:
        imports += "from gptqmodel.adapter.adapter import Lora\n"
        arguments.append(f'adapter=Lora(rank={rank}, path="{_ADAPTER_PATH}")')
    return Usage(GPTQMODEL, "python", f"{imports}\n{_call(subject, 'GPTQModel.load', *arguments)}", "")


def _command(subject: Subject, *words: str) -> str:
    return " ".join([*words, "--trust-remote-code"] if subject.needs_remote_code else words)


def _call(subject: Subject, function: str, *arguments: str) -> str:
    trust = ["trust_remote_code=True"] if subject.needs_remote_code else []
    return f"""model = {function}({", ".join(['"OUT"', *arguments, *trust])})"""
