import os
from contextlib import contextmanager

import pytest
import tiny
import torch

import rayquant
from rayquant.actors import pool
from rayquant.actors.startup import ray_session
from rayquant.events import Notice

os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def cluster():
    """One loopback Ray for all tests, which `rayquant.quantize` finds connected, and commands join by address."""
    with ray_session(None, cpus=6):
        import ray

        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="session")
def actors(cluster):
    """Three, which share the GPU if there is one."""
    import ray

    from rayquant.actors.actor import Actor

    gpus = 0.2 if ray.cluster_resources().get("GPU") else 0
    return [Actor.options(num_cpus=1, num_gpus=gpus).remote(number, 1) for number in range(3)]


@pytest.fixture
def warm_pool(actors, monkeypatch):
    """Jobs in this process get real actors that have already imported torch, which saves seconds on each."""

    @contextmanager
    def open_pool(settings, earlier_threads=None):
        yield pool.Pool(actors[: settings.workers or 1], threads=1)

    monkeypatch.setattr(pool, "open_pool", open_pool)


@pytest.fixture
def quantize(warm_pool, rows_file, tmp_path):
    """Quantizes at group size 32 into `tmp_path / name`, and returns that folder. Events go to `quantize.events`."""

    def run(model, name="out", **settings):
        run.events = []
        defaults = {"calibration": rows_file, "group_size": 32, "on_event": run.events.append}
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
