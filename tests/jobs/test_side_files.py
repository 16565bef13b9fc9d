"""Only a model's own files reach the output, and the rest is listed."""

import json
import shutil

import in_process
import pytest
import releases
from outputs import config_of, digests

import rayquant
from rayquant.cli.display import summary_lines
from rayquant.pipeline.source.side_files import SideFiles
from rayquant.storage import Folder

NEEDED = [
    "LICENSE",
    "LICENSE-MODEL",
    "MODEL_LICENSE.txt",
    "Notice.txt",
    "USE_POLICY.md",
    "chat_template.jinja",
    "additional_chat_templates/tools.jinja",
    "tiktoken.model",
    "tokenizer.model.v3",
    "qwen3coder_tool_parser.py",
    "1_Pooling/config.json",
]
PRIVATE = [
    "train.jsonl",
    "train.json",
    "train.txt",
    "train.py",
    "license_plates.txt",
    "trainer_state.json",
    "tokenizer_corpus.txt",
    "wandb/debug.log",
    "optimizer_0/__0_0.distcp",
    "checkpoint-10/tokenizer.json",
    "additional_chat_templates/notes.txt",
    ".env",
]
STORAGE = [
    "adapter_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "params.json",
    "pytorch_model.bin.index.json",
    "checklist.chk",
    "SHA256SUMS",
    "model-00001-of-00009.safetensors",
]


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def source(models, tmp_path):
    return shutil.copytree(models("llama"), tmp_path / "source")


def test_a_training_folder_gives_only_the_model(source, tmp_path):
    put(source, dict.fromkeys(NEEDED, "needed") | dict.fromkeys([*PRIVATE, *STORAGE], "private"))
    put(source, {"hf_quant_config.json": '{"producer": "private", "quantization": {"quant_algo": "FP8"}}'})
    (source / "loop").symlink_to(source)
    summary = in_process.quantize(source, tmp_path / "out", method="rtn").summary
    put(tmp_path / "out", dict.fromkeys(["train.jsonl", "hf_quant_config.json"], "private"))
    exported = rayquant.export(tmp_path / "out", tmp_path / "new", format="gptq")
    for name in ("train.jsonl", "hf_quant_config.json"):
        assert name in " ".join(exported.cautions)
        (tmp_path / "out" / name).unlink()

    for folder in (tmp_path / "out", tmp_path / "new"):
        files = digests(folder, "*")
        assert {*NEEDED, "tokenizer.json", "tokenizer_config.json"} < files.keys()
        assert not [name for name in files if b"private" in (folder / name).read_bytes()]
    forecast = rayquant.plan(source, method="rtn", threads=1)
    for said in (forecast.cautions, summary.cautions, summary_lines(summary)):
        assert all(name in " ".join(said) for name in ("train.jsonl", "wandb", "PEFT adapter", *STORAGE))


def test_code_comes_with_what_it_imports_and_names(tmp_path):
    needed = {
        "net.py": "from .layers import Block\nfrom . import (\n    rope,\n)\nCONFIG = 'quantize_config.json'\n",
        "layers.py": "def forward():\n    from .net import Net\n",
        "rope.py": "",
        "words.py": 'vocab_files_names = {"vocab_file": "words.dat"}\n',
        "words.dat": "",
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["lab/model--words.Words", None]}}),
    }
    put(tmp_path, needed | dict.fromkeys(["train.py", "quantize_config.json"], ""))
    config = {"auto_map": {"AutoModel": "net.Net", "AutoConfig": "../outside.Config"}}
    found = SideFiles.of(Folder.at(tmp_path), config, ())
    assert found.sizes.keys() == needed.keys()
    assert found.left_out == ("quantize_config.json", "train.py")


def test_the_config_no_longer_describes_the_sources_storage(source, tmp_path):
    (source / "model.safetensors").rename(source / "weights.safetensors")
    stale = {
        "transformers_weights": "weights.safetensors",
        "compression_config": {"format": "dense"},
        "quantization": {"bits": 4},
        "_name_or_path": "/home/someone/run-7",
    }
    releases.edit_config(source, **stale, vision_config={"width": 8, "quantization_config": {"bits": 8}})
    in_process.quantize(source, tmp_path / "out", method="rtn")
    config = config_of(tmp_path / "out")
    assert not config.keys() & stale.keys()
    assert config["vision_config"] == {"width": 8}
