"""An output as it is planned: its tensors, its quantization config, and what the engines will make of it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from rayquant.events import LEFT_FLOAT, LinearRecord
from rayquant.formats.declaration import Declaration
from rayquant.formats.engines import GPTQMODEL, VLLM, Output, first_obstacles
from rayquant.formats.engines.refusals import is_made_to_fail
from rayquant.formats.registry import ENCODERS
from rayquant.pipeline.planning.declaring import declaration_of
from rayquant.pipeline.planning.engine_view import engine_view
from rayquant.pipeline.planning.module_table import ModuleTable
from rayquant.pipeline.planning.output_tensors import OutputTensors
from rayquant.pipeline.planning.stale_scales import stale_scale_cautions


class OutputSpec:
    def __init__(self, modules: ModuleTable) -> None:
        self.modules = modules
        self.model_info = modules.model_info
        self.settings = modules.settings
        self.tensors = OutputTensors(modules)

    @cached_property
    def declaration(self) -> Declaration:
        return declaration_of(self.tensors)

    @cached_property
    def for_engines(self) -> Output:
        return engine_view(self.tensors, self.declaration)

    @property
    def quantization_config(self) -> dict | None:
        return self.final_config(records=())

    def final_config(self, records: Iterable[LinearRecord]) -> dict | None:
        """Which starved experts stay float is known only once their tokens have been counted."""
        if not self.settings.rounding:
            return None
        starved = (record.module for record in records if record.fallback.startswith(LEFT_FLOAT))
        declaration = replace(self.declaration, floats=[*self.declaration.floats, *starved])
        return ENCODERS[self.settings.format].describe(declaration)

    def engine_cautions(self) -> Iterator[str]:
        output = self.for_engines
        limits = first_obstacles(output)
        yield from stale_scale_cautions(self.model_info)
        for engine, limit in limits.items():
            if not limit or (engine == GPTQMODEL and output.is_compressed_tensors):
                continue
            if limit.silent and not is_made_to_fail(engine, output):
                yield f"Do not load the result with {engine}, whose outputs would be wrong: {limit.reason}."
            else:
                yield f"{engine} will not load the result: {limit.reason}."
        if output.has_int8_inputs and not limits[VLLM]:
            yield (
                "vLLM runs the result with 16-bit activations, "
                "unless it is given --linear-backend humming and VLLM_STRICT_QUANT_SCHEME=1."
            )
