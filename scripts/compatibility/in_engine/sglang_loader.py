"""SGLang's own classes and loader, on one rank of a GPU that is not there."""

import os

import stand_in_gpu

# With this on, DeepSeek-V4 runs a kernel as it loads.
os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"

stand_in_gpu.empty_libraries(
    *("sgl_kernel", "flashinfer", "torchvision", "tvm_ffi", "xgrammar", "pynvml", "cuda", "cutlass", "numba"),
    *("deep_gemm", "torchaudio"),
)
stand_in_gpu.pretend()

import torch
from rank_check import check_rank
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_loader.loader import DefaultModelLoader, resolve_model_shared_experts
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.deepseek_common import deepseek_weight_loader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, get_model, publish
from sglang.srt.server_args import ServerArgs


class Loader:
    def __init__(self, config: ModelConfig, shared_experts: object) -> None:
        self.config = config
        self.shared_experts = shared_experts
        self.loader = DefaultModelLoader(LoadConfig(model_loader_extra_config={"enable_multithread_load": False}))
        with get_model().override(shared_experts=shared_experts):
            self.model = self.loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))

    def load(self, watch) -> None:
        with get_model().override(shared_experts=self.shared_experts), set_default_torch_dtype(self.config.dtype):
            weights = watch(self.loader._get_all_weights(self.config, self.model))
            self.loader.load_weights_only(self.model, weights, torch.device("cpu"))


def blank_awq_weight(words: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return scales.new_zeros(len(words), scales.shape[1])


def prepare(architectures: set[str]) -> None:
    # MLA runs these kernels on its kv_b_proj as it loads, for a copy that is no parameter.
    deepseek_weight_loader.awq_dequantize_func = lambda: blank_awq_weight
    torch.library.register_kernel("sglang::per_tensor_quant_fp8", "cpu", lambda *_: None)
    # It would fall back on transformers' classes for a family whose module it cannot import.
    if missing := architectures - ModelRegistry.get_supported_archs():
        raise ImportError(f"SGLang's classes for {', '.join(missing)} cannot be imported.")


def run(trial: dict) -> dict:
    ranks = trial["ranks"]
    arguments = ServerArgs(
        model_path=trial["checkpoint"],
        tp_size=ranks,
        ep_size=ranks if trial["expert_parallel"] else 1,
        speculative_algorithm="NEXTN" if trial["has_draft"] else None,
        disable_custom_all_reduce=True,
        host="127.0.0.1",
    )
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=trial["rank"], gpu_id=0))
    stand_in_gpu.join_alone(trial["rank"], ranks)
    stand_in_gpu.without_communicators(parallel_state.GroupCoordinator)
    bootstrap.init_parallel_runtime(server_args=arguments, device="cuda", dist_port=29500)
    bootstrap.init_layer_runtime(model_config=ModelConfig.from_server_args(arguments))
    initialize_moe_config()
    initialize_fp8_gemm_config()
    shared_experts = {}

    def build(folder: str, is_draft: bool) -> Loader:
        config = ModelConfig.from_server_args(arguments, model_path=folder, is_draft_model=is_draft)
        if folder == trial["dense"]:
            config.quantization = None
        # The dense model must fuse its shared experts if the quantized one does.
        own = resolve_model_shared_experts(config, LoadConfig())
        return Loader(config, shared_experts.setdefault(is_draft, own))

    return check_rank(build, trial)
