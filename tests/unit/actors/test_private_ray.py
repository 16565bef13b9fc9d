"""Sizing a private Ray, and the folders that it leaves."""

from types import SimpleNamespace

import pytest

from rayquant import RayquantError
from rayquant.actors import host_memory, ray_session
from rayquant.actors.host_memory import HostMemory, available_bytes
from rayquant.actors.private_folder import private_folder
from rayquant.actors.ray_session import private_spill
from rayquant.settings import ClusterSettings

GIB = 1 << 30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes control groups' files on a machine that has 20 GiB available."""
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * GIB))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({"memory.max": "max"}, 20),
        ({"memory.max": 8 * GIB, "memory.current": 5 * GIB, "memory.stat": f"anon 1\ninactive_file {2 * GIB}"}, 5),
        ({"own": "0::/slurm/job/step", "slurm/job/memory.max": 3 * GIB, "slurm/job/step/memory.max": "max"}, 3),
        (
            {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB, "memory/memory.stat": "a 1"},
            3,
        ),
        ({"own": "5:cpu,cpuacct:/a\n4:memory:/b", "memory/b/memory.limit_in_bytes": 2 * GIB}, 2),
        ({"memory/memory.limit_in_bytes": 2**63 - 4096}, 20),
    ],
)
def test_available_memory_is_the_least_that_any_limit_leaves(cgroups, files, gib):
    cgroups(files)
    assert available_bytes() == gib * GIB


@pytest.mark.parametrize(
    ("settings", "advice"), [({"workers": 8}, "lower --workers"), ({"object_store": 3}, "lower --object-store")]
)
def test_what_cannot_fit_is_refused_before_anything_starts(cgroups, settings, advice):
    cgroups({"memory.max": 2 * GIB})
    assert sum(HostMemory.for_private_ray(ClusterSettings())[:2]) == 2 * GIB
    with pytest.raises(RayquantError, match=advice):
        HostMemory.for_private_ray(ClusterSettings(**settings))


def test_a_spill_directory_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RayquantError, match="file is a file"):
        private_spill(ClusterSettings(spill_dir=tmp_path / "file" / "spill"), HostMemory(1, 1, False))


def test_only_abandoned_folders_of_ours_are_swept(tmp_path):
    for name in ("spill-abandoned/rayquant-owner.lock", "spill-of-the-user/notes.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with private_folder(tmp_path, "spill-") as in_use, private_folder(tmp_path, "spill-") as later:
        assert {path.name for path in tmp_path.iterdir()} == {in_use.name, later.name, "spill-of-the-user"}
    assert [path.name for path in tmp_path.iterdir()] == ["spill-of-the-user"]


@pytest.mark.parametrize("version", ["2.44.0", "2.62.0", "3.0.0.dev0"])
def test_a_private_ray_of_an_untried_version_is_refused(monkeypatch, version):
    monkeypatch.setattr(ray_session.metadata, "version", lambda name: version)
    monkeypatch.setattr(ray_session, "_is_connected", lambda: False)
    with pytest.raises(RayquantError, match=r"--address, or install 'ray>=2.56,<2.62'"):
        ray_session.ray_session(ClusterSettings()).__enter__()
