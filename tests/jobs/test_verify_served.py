"""`verify --vllm` and `--sglang`, against a stand-in server. test_real_engines.py has a real one."""

import json
import shutil
import sys
import tempfile

import in_process
import psutil
import pytest
import torch
from outputs import float_model
from paths import SUPPORT
from typer.testing import CliRunner

import rayquant
from rayquant import RayquantError
from rayquant.cli.commands import app
from rayquant.pipeline.serving.reference import reference_logprobs
from rayquant.pipeline.source import Source
from rayquant.settings import VerifySettings

STORED = "rayquant-logprobs.json"


@pytest.fixture(scope="module")
def out(models, tmp_path_factory):
    """The model writes its own rows, so they may be published."""
    folder = tmp_path_factory.mktemp("served") / "out"
    settings = {"method": "gptq", "samples": 2, "seq_len": 24, "group_size": 32, "tensor_parallel": 2}
    in_process.quantize(models("mixtral"), folder, **settings)
    return folder


@pytest.fixture
def server_record(tmp_path, monkeypatch):
    """Puts the stand-in where this Python looks for the engines. Gives the file in which it notes its start."""
    for module in ("vllm/entrypoints/cli/main.py", "sglang/launch_server.py"):
        (tmp_path / module).parent.mkdir(parents=True)
        shutil.copy(SUPPORT / "stand_in_server.py", tmp_path / module)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SERVER_RECORD", str(tmp_path / "record.json"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "record.json"


def assert_are_the_checkpoints(out, rows, values):
    model = float_model(out, dtype=torch.float32)
    for row, found in zip(rows, values, strict=True):
        ids = torch.tensor(row)
        wanted = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert (wanted - torch.tensor(found)).abs().mean() < 0.02


def test_the_job_stores_its_public_rows_and_export_passes_them_on(out, tmp_path):
    stored = json.loads((out / STORED).read_text())
    assert len(stored["rows"]) == 8
    assert_are_the_checkpoints(out, stored["rows"], stored["values"])
    rayquant.export(out, tmp_path, format="dense")
    assert (tmp_path / STORED).read_bytes() == (out / STORED).read_bytes()
    assert not rayquant.verify(tmp_path).cautions


def test_private_rows_are_not_stored_and_a_text_serves_instead(models, rows_file, tmp_path):
    done = in_process.quantize(models("llama"), tmp_path, method="rtn", group_size=32, eval_text=rows_file)
    assert done.summary.report.scores
    assert not (tmp_path / STORED).exists()
    with pytest.raises(RayquantError, match="pass --text FILE"):
        rayquant.verify(tmp_path, vllm=sys.executable)
    settings = VerifySettings(vllm=sys.executable, text=rows_file)
    computed = reference_logprobs(Source.open(tmp_path, download=False), settings)
    assert len(computed.rows) == 4
    assert_are_the_checkpoints(tmp_path, computed.rows, computed.values)


@pytest.mark.parametrize(("engine", "flag"), [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size")])
def test_an_engine_that_agrees_passes_and_is_stopped(out, server_record, tmp_path, engine, flag):
    words = ["verify", str(out), f"--{engine}", sys.executable, "--engine-args", "--offset 0.05"]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 0, result.output
    assert "over 184 tokens, log-probabilities differ by 0.0500 on average" in result.stdout
    record = json.loads(server_record.read_text())
    assert f"{flag} 2 " in " ".join(record["arguments"])
    assert "--host 127.0.0.1 " in " ".join(record["arguments"])
    assert not psutil.pid_exists(record["pid"])
    assert not list(tmp_path.glob("*.log"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine_args": "--offset 0.3"}, r"off by 0\.300 on average"),
        ({"engine_args": "--offset nan"}, "off by nan"),
        (
            {"engine_args": "--fail weights_proj"},
            r"did not load the checkpoint \(KeyError: 'weights_proj'\); see .*log",
        ),
        ({"engine_args": "'open"}, "No closing quotation"),
        ({"engine_args": "--hang", "timeout": 0.1}, "was not up after"),
        ({"vllm": "no-such-python"}, "no-such-python is not a program"),
        ({"sglang": sys.executable}, "not both"),
        ({"vllm": None, "tolerance": 1}, "needs vllm or sglang"),
    ],
)
def test_what_fails_is_named(out, server_record, settings, message):
    with pytest.raises(RayquantError, match=message):
        rayquant.verify(out, **{"vllm": sys.executable} | settings)
    assert not [child for child in psutil.Process().children() if "vllm.entrypoints.cli.main" in child.cmdline()]


def test_a_damaged_output_is_not_served(out, server_record, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy")
    (copy / "tokenizer.json").write_text("{}")
    with pytest.raises(RayquantError, match=r"tokenizer\.json has 2 bytes"):
        rayquant.verify(copy, vllm=sys.executable)
    (copy / STORED).write_text('{"rows": [[3, 4]], "values": [[]]}')
    with pytest.raises(RayquantError, match="the values do not fit the rows"):
        rayquant.verify(copy, vllm=sys.executable)
    assert not server_record.exists()
