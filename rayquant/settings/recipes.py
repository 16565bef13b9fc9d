"""Recipes: the user's YAML files, and those that come with rayquant, which go by name."""

import os
from pathlib import Path
from typing import Any

from rayquant.errors import RayquantError
from rayquant.settings.limited_yaml import MAX_YAML_BYTES, parse_yaml

# In a checkout, a link to the folder at the top. A wheel holds the files themselves.
_BUILT_IN = Path(__file__).parents[1] / "configs"


def built_in_recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(_BUILT_IN.glob("*.yaml"), key=lambda file: file.stem)}


def read_recipe(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(recipe)
    path = Path(recipe)
    built_in = built_in_recipes()
    # A folder does not hide a recipe, since an output may well be named after one.
    if name in built_in and not path.is_file():
        path = built_in[name]
    try:
        with path.open("rb") as file:
            content = parse_yaml(file.read(MAX_YAML_BYTES + 1))
    except OSError as error:
        names = "" if os.sep in name else f"; the built-in recipes are {', '.join(built_in)}"
        raise RayquantError(f"The recipe {path} cannot be read ({error.strerror}){names}.") from None
    except ValueError as error:
        raise RayquantError(f"The recipe {path} cannot be read: {error}.") from None
    if not isinstance(content, dict):
        raise RayquantError(f"The recipe {path} should be a mapping of settings, such as 'bits: 4'.")
    return {str(key).replace("-", "_"): value for key, value in content.items()}
