"""What an installed rayquant holds."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from paths import ROOT

from rayquant import RayquantError
from rayquant.settings import Settings, parse


def test_the_wheel_holds_recipes_templates_types_and_licence(tmp_path):
    for name in ("rayquant", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        names = set(wheel.namelist())
    files = (file for file in (tmp_path / "rayquant").rglob("*") if file.is_file())
    assert {str(file.relative_to(tmp_path)) for file in files} <= names
    assert {f"rayquant/configs/{file.name}" for file in (ROOT / "configs").iterdir()} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_recipes_go_by_name_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen3-moe").mkdir()
    assert parse(Settings, {}, "qwen3-moe") == parse(Settings, {}, ROOT / "configs" / "qwen3-moe.yaml")
    (tmp_path / "kimi-k2").write_text("bits: 8")
    assert parse(Settings, {}, "kimi-k2") == Settings(bits=8)
    with pytest.raises(RayquantError, match=r"built-in recipes are deepseek-v3, .*example, .*qwen3-moe-hopper\.$"):
        parse(Settings, {}, "qwen3")
