"""The names by which the engines look for a module in an output's config."""

import re

from rayquant.pipeline.planning.module_table import Scope

_WRAPPED = re.compile(r"^(language_model\.model|model\.language_model)\.|^language_model\.")


def spellings(scope: Scope, module: str) -> list[str]:
    """Its name on disk first."""
    names = scope.facts.spellings(module)
    # SGLang builds some wrappers' text model under no prefix, and so does AutoModelForCausalLM.
    names += [_WRAPPED.sub(lambda match: "model." if match[1] else "", name) for name in names]
    names += scope.family.aliases(module)
    twin = scope.draft_name(module)
    if twin and twin not in scope.candidates:
        names.append(twin)
    return list(dict.fromkeys(names))
