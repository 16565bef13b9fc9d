"""The command as users run it: in its own process, with its own Ray or another's, and interrupted."""

import json
import os
import signal
import threading
import time

import pytest
import tiny
import torch
from commands import Command
from outputs import config_of, digests

import rayquant
from rayquant import LayerDone

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Enough layers for a signal to arrive while work is under way."""
    return tiny.save_model("mixtral", tmp_path_factory.mktemp("deep") / "model", num_hidden_layers=12)


def test_signals_leave_nothing_running_and_change_no_byte(quantize, deep_model, rows_file, tmp_path):
    wanted = digests(quantize(deep_model, "unbroken", method="gptq"))
    out = tmp_path / "out"
    arguments = ("quantize", deep_model, out, "--calibration", rows_file, "--method", "gptq", "--group-size", 32)

    def interrupt_twice(command):
        for _ in range(2):
            os.killpg(command.process.pid, signal.SIGINT)
            time.sleep(0.2)

    for kill, status, advice in [
        (lambda command: command.process.terminate(), 130, "same command resumes"),
        (interrupt_twice, 130, "same command resumes"),
        (lambda command: command.process.kill(), -signal.SIGKILL, ""),
    ]:
        command = Command(*arguments, "--threads", 1, "--workers", 1)
        command.wait_for(": committed")
        kill(command)
        assert command.finish() == status
        assert advice in command.stderr
        assert "Traceback" not in command.stderr
        assert not (out / "config.json").exists()
        assert not command.leftovers()
    command = Command(*arguments)
    assert command.finish() == 0
    assert "Resuming with" in command.stderr
    assert "Relative error" in command.stdout
    assert digests(out) == wanted
    assert not command.leftovers()
    assert digests(quantize(deep_model, "on the tests' own Ray", method="gptq")) == wanted


def test_a_signal_that_another_thread_takes_stops_the_job(quantize, deep_model, tmp_path):
    def signal_own_thread(event):
        if isinstance(event, LayerDone) and event.layer == 0:
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            quantize(deep_model, method="gptq", on_event=signal_own_thread)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert rayquant.status(tmp_path / "out").committed_layers < 12


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests' own actors hold the cluster's GPU")
def test_joining_a_cluster_with_a_recipe_and_evaluating(cluster, models, rows_file, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"method: awq\nbits: 3\ngroup-size: 32\ncalibration: {rows_file}\n")
    source, out = models("mixtral"), tmp_path / "[bold]out"
    command = Command(
        "quantize", source, out, "--config", tmp_path / "recipe.yaml", "--bits", 8, "--workers", 2, join=cluster
    )
    assert command.finish() == 0, command.stderr
    assert "[bold]out" in command.stdout
    assert "layer 1: committed (2/2), hidden-state error" in command.stderr
    weights = config_of(out)["quantization_config"]["config_groups"]["group_0"]["weights"]
    assert (weights["num_bits"], weights["group_size"]) == (8, 32)
    command = Command("eval", source, out, "--text", rows_file, "--json", "--workers", 1, join=cluster)
    assert command.finish() == 0, command.stderr
    result = json.loads(command.stdout)
    assert 0 < result["kl"] < 1e-3
    assert {"ppl", "source_ppl", "top1", "layers"} < result.keys()
    command = Command("quantize", source, tmp_path / "big", "--method", "rtn", "--workers", 99, join=cluster)
    assert (command.finish(), command.stderr) == (1, "Error: 99 workers need a CPU each, and the cluster has 6.\n")
