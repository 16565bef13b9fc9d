"""The manual's examples run, on tiny models in place of the real ones, and its flags and links exist."""

import re

import pytest
import typer
from paths import ROOT

import rayquant
from rayquant.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]


def test_the_recipes(models, rows_file, tmp_path):
    (recipe,) = blocks(ROOT / "docs/recipes.md", "yaml")
    (tmp_path / "recipe.yaml").write_text(recipe)
    forecast = rayquant.plan(
        models("deepseek_v3"), config=tmp_path / "recipe.yaml", calibration=rows_file, group_size=32
    )
    assert {"float", "gptq, 4 bits, group size 32, symmetric"} < {share.treatment for share in forecast.shares}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_flags_and_links_exist(page):
    known = typer.main.get_command(app).commands
    for name, rest in re.findall(r"\brayquant (\w+) (.*)", "\n".join(commands(page))):
        flags = {flag for option in known[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert set(re.findall(r'(?<!")--[\w-]+', rest)) <= flags
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}
