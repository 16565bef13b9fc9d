import os

import pytest
import tiny
import torch

import rayquant
from rayquant.actors import ray_session
from rayquant.events import Notice
from rayquant.pipeline import entry_points
from rayquant.pipeline.local import local_executor

os.environ |= {"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
torch.set_num_threads(1)
pytest_plugins = ["remote_code", "s3_server", "task_hooks"]


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    """The API runs its jobs on the local executor, even after the tests in cluster/ have connected to Ray."""

    def open_locally(settings, listener, earlier_threads=None):
        defaults = {"threads": settings.threads or earlier_threads or 1, "workers": settings.workers or 1}
        return local_executor(settings.model_copy(update=defaults), listener)

    monkeypatch.setattr(entry_points, "open_pool", open_locally)
    monkeypatch.setattr(ray_session, "_is_connected", lambda: False)


@pytest.fixture
def quantize(rows_file, tmp_path):
    """Quantizes at group size 32 into `tmp_path / name`, and returns that folder. Events go to `quantize.events`."""

    def run(model, name="out", **settings):
        run.events = []
        defaults = {"calibration": rows_file, "group_size": 32, "on_event": run.events.append}
        defaults |= {"added_tokens": 0} if settings.get("method") == "tuned" else {}
        run.summary = rayquant.quantize(model, tmp_path / name, **defaults | settings)
        run.notices = " ".join(event.message for event in run.events if isinstance(event, Notice))
        return tmp_path / name

    return run


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("llama")` is the folder of a tiny random model, made once."""
    root = tmp_path_factory.mktemp("models")

    def model(family, dtype=torch.bfloat16):
        folder = root / f"{family}-{str(dtype).removeprefix('torch.')}"
        return folder if folder.exists() else tiny.save_model(family, folder, dtype)

    return model


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.random_rows())
