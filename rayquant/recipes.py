"""Recipes: the user's YAML files, and those that come with rayquant, which go by name."""

import os
from pathlib import Path
from typing import Any

import yaml

from rayquant.errors import RayquantError, first_line

# In a checkout, a link to the folder at the top. A wheel holds the files themselves.
_BUILT_IN = Path(__file__).with_name("configs")


def read_recipe(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    path, built_in = Path(recipe), {file.stem: file for file in sorted(_BUILT_IN.glob("*.yaml"))}
    # A folder does not hide a recipe, since an output may well be named after one.
    if (name := os.fspath(recipe)) in built_in and not path.is_file():
        path = built_in[name]
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        names = "" if os.sep in name else f"; the built-in recipes are {', '.join(built_in)}"
        raise RayquantError(f"The recipe {path} cannot be read ({error.strerror}){names}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RayquantError(f"The recipe {path} is not valid YAML at line {line} ({error.problem}).") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise RayquantError(f"The recipe {path} is not valid YAML ({first_line(error)}).") from None
    if not isinstance(content, dict):
        raise RayquantError(f"The recipe {path} should be a mapping of settings, such as 'bits: 4'.")
    return {str(key).replace("-", "_"): value for key, value in content.items()}
