"""`gs://`, through pyarrow's real client. It lists no folders, which the rest of rayquant must not depend on."""

import in_process
import pytest
from gcs_server import StorageProcess
from outputs import digests

import rayquant
from rayquant import RayquantError, Stage
from rayquant.storage import Folder


@pytest.fixture(scope="module")
def server():
    with StorageProcess() as process:
        yield process.Storage()


@pytest.fixture
def storage(server):
    server.reset()
    return server


def test_a_work_directory_that_holds_only_folders_is_not_empty(storage, models):
    source = storage.upload(models("llama"), "models/llama")
    before = storage.names()
    with pytest.raises(RayquantError, match="holds other files, such as llama"):
        in_process.quantize(source, storage.uri("out"), method="rtn", work_dir=storage.uri("models"))
    assert storage.names() == before


def test_a_job_resumes_from_its_save_and_removes_only_its_own(storage, models, rows_file, tmp_path, stages):
    settings = {"method": "gptq", "calibration": rows_file, "samples": 4, "group_size": 32}
    in_process.quantize(models("mixtral"), tmp_path, **settings)
    source, out = storage.upload(models("mixtral"), "source"), storage.uri("out")
    in_process.quantize(source, out, work_dir=storage.uri("work"), stop_after_layer=0, **settings)
    own = ["work/layer-0000/notes.txt", "work/results/table.csv"]
    for name in own:
        storage.put(name, b"mine")

    in_process.quantize(source, out, work_dir=storage.uri("work"), **settings)
    assert Stage("restoring activations") in stages
    assert storage.names("work") == own
    assert all(storage.get(f"out/{name}") == (tmp_path / name).read_bytes() for name in digests(tmp_path))
    assert rayquant.verify(out).files == len(storage.names("out/")) - 1


def test_a_source_that_is_replaced_stops_the_job(storage, models, before_task):
    source = storage.upload(models("llama"), "source")
    before_task(2, lambda: storage.put("source/model.safetensors", storage.get("source/model.safetensors")))
    with pytest.raises(RayquantError, match=r"model\.safetensors changed while"):
        in_process.quantize(source, storage.uri("out"), method="rtn")


def test_a_failed_write_leaves_the_old_object_and_no_new_one(storage):
    def fail_half_way(stream):
        stream.write(b"half")
        raise RayquantError("no more")

    folder = Folder.at(storage.uri("folder"))
    folder.write("old", b"good")
    for name in ("old", "new"):
        with pytest.raises(RayquantError, match="no more"):
            folder.create(name, fail_half_way)
    storage.refuse_uploads()
    with pytest.raises(OSError):
        folder.write("old", b"refused")
    assert storage.names() == ["folder/old"]
    assert storage.get("folder/old") == b"good"
