"""A fixture for a model that comes with its own code."""

import json

import pytest
import tiny
import torch
from outputs import config_of

REMOTE_MODEL = """
import os
from pathlib import Path

import transformers

Path(os.environ["RAN_MARK"]).touch() if "RAN_MARK" in os.environ else None


class HomeConfig(transformers.LlamaConfig):
    model_type = "home"


class HomeForCausalLM(transformers.LlamaForCausalLM):
    config_class = HomeConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 3 * output.logits
        return output
"""


@pytest.fixture
def remote_source(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("RAN_MARK", str(tmp_path / "ran"))
    source = tiny.save_model("llama", tmp_path / "source", torch.float32)
    (source / "modeling_home.py").write_text(REMOTE_MODEL)
    classes = {"AutoConfig": "modeling_home.HomeConfig", "AutoModelForCausalLM": "modeling_home.HomeForCausalLM"}
    (source / "config.json").write_text(json.dumps(config_of(source) | {"model_type": "home", "auto_map": classes}))
    return source
