"""vLLM's log-probabilities on a CPU, for some rows and for a few tokens that it writes after each."""

import os

import stand_in_gpu

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_INT4_W4A8": "0"}
# Only images and n-gram drafts pass through these. PyPI's torchvision needs CUDA.
stand_in_gpu.empty_libraries("torchvision", "numba")

import plain_kernels
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.layers.quantization import get_quantization_config

NEW_TOKENS = 4


def prepare(architectures: set[str]) -> None:
    plain_kernels.register()
    get_quantization_config("compressed-tensors")
    # A class that is registered by name is inspected in a new interpreter, which imports vLLM again.
    for name in sorted(architectures):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def run(trial: dict) -> dict:
    engine = LLM(
        trial["checkpoint"],
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        kv_cache_memory_bytes=2**26,
        language_model_only=True,
        skip_tokenizer_init=True,
    )
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, prompt_logprobs=0, logprobs=0)
    result = {"rows": [], "logprobs": []}
    for answer in engine.generate([{"prompt_token_ids": row} for row in trial["rows"]], sampling, use_tqdm=False):
        ids = [*answer.prompt_token_ids, *answer.outputs[0].token_ids]
        places = [*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs]
        result["rows"].append(ids)
        result["logprobs"].append([place[token].logprob for token, place in zip(ids[1:], places, strict=True)])
    return result
