"""Try tiny checkpoints of each family and recipe in the engines' own code. It fails if one does worse than `plan` says.

    python scripts/compatibility/install_engines.py VENVS
    python scripts/compatibility/check_engines.py WORK VENVS [--only RE] [--checks NAME ...] [--store]

WORK keeps checkpoints, results and logs. A later run tries again only the cases whose config.json has changed, so
empty it after a change to the tensors alone.
"""

import argparse
import json
import re
import sys
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from cases import Case, Planned, all_cases
from checks import CHECKS, Finding, run_checks
from install_engines import VERSIONS

from rayquant import RayquantError
from rayquant.formats.engines import Output, obstacles
from rayquant.formats.engines.limit_checks import conditions
from rayquant.formats.engines.refusals import is_made_to_fail
from rayquant.formats.engines.results import RESULTS_FILE, stored_results


def make_cases(cases: list[Case], work: Path) -> tuple[list[tuple[Case, Planned]], list[dict]]:
    """Those that were made, and a row of results for each that rayquant refuses."""
    made = []
    refused = []
    # The default's dense export gives a family's floor.
    for family in dict.fromkeys(case.family for case in cases):
        Case(family, "default", {}).make(work)
    for case in cases:
        try:
            made.append((case, case.make(work)))
        except RayquantError as refusal:
            print(f"{'refused':10}{case.label:60}{refusal}")
            refused.append({"family": case.family, "recipe": case.recipe, "refusal": str(refusal)})
    return made, refused


def is_broken(name: str, finding: Finding, output: Output, stored: str | None) -> bool:
    """Whether the engine does worse than is `stored`, is wrong in silence, or fails for no known reason."""
    if stored == "right":
        return finding.outcome != "right"
    engine = CHECKS[name].method.engine
    if finding.outcome == "wrong":
        is_warned_of = any(limit.silent for limit in obstacles(output)[engine])
        return not is_warned_of or is_made_to_fail(engine, output)
    if finding.outcome != "fails":
        return False
    if stored == "fails" or obstacles(output)[engine]:
        return False
    if name == "vllm-serve":
        # A CPU lacks kernels that a GPU has for the other formats, so vllm-load decides on those.
        is_plain = not output.uses(lambda scheme: not (scheme.symmetric and scheme.is_integer))
        has_wider_experts = any(scheme.bits > 4 for scheme in output.expert_schemes)
        return output.format == "compressed-tensors" and is_plain and not has_wider_experts
    return not (name.endswith("-ep") and any("expert parallelism" in one.when for one in conditions(output, engine)))


def stored_outcome(case: Case, name: str) -> str | None:
    rows = (row for row in stored_results()["cases"] if (row["family"], row["recipe"]) == (case.family, case.recipe))
    return next((row.get("checks", {}).get(name) for row in rows), None)


def judge(case: Case, planned: Planned, names: list[str], work: Path) -> tuple[dict, int]:
    """The case's row of results, and how many of its checks are broken. Each is printed."""
    output = planned.output
    outcomes = {}
    broken = 0
    for name in names:
        if not CHECKS[name].suits(case, output):
            continue
        finding = CHECKS[name].method.finding(case, work)
        outcomes[name] = finding.outcome
        word = "unknown" if finding.outcome == "unknown" else "ok"
        if is_broken(name, finding, output, stored_outcome(case, name)):
            word = "BROKEN"
            broken += 1
        elif finding.outcome == "right" and obstacles(output)[CHECKS[name].method.engine]:
            # A limit of the kernels does not show in loading.
            word = "limited"
        print(f"{word:10}{case.label:60}{name:18}{finding.outcome:8}{finding.detail}")
    row = {
        "family": case.family,
        "recipe": case.recipe,
        "checks": outcomes,
        "obstacles": [engine for engine, limits in obstacles(output).items() if limits],
        "digest": planned.digest,
        "model_type": output.model_type,
        "format": output.format,
        "linears": {storage: sorted(kinds) for storage, kinds in sorted(output.linears.items())},
    }
    return row, broken


def store(rows: list[dict]) -> None:
    """Beside the results of cases and checks that were not run now."""
    stored = {(row["family"], row["recipe"]): row for row in stored_results()["cases"]}
    for row in rows:
        key = row["family"], row["recipe"]
        if "digest" in row and stored.get(key, {}).get("digest") == row["digest"]:
            row["checks"] = stored[key]["checks"] | row["checks"]
        stored[key] = row
    keys = ((case.family, case.recipe) for case in all_cases())
    lines = ",\n".join(json.dumps(stored[key]) for key in keys if key in stored)
    versions = json.dumps(VERSIONS | {"transformers": version("transformers")})
    RESULTS_FILE.write_text(f'{{"versions": {versions}, "cases": [\n{lines}\n]}}\n')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("venvs", type=Path)
    parser.add_argument("--only", default="", metavar="RE", help="only the cases whose 'family: recipe' it matches")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--store", action="store_true", help="write the results that plan, the card and the docs use")
    args = parser.parse_args()
    cases = [case for case in all_cases() if re.search(args.only, case.label)]
    if not cases:
        sys.exit(f"No case matches {args.only!r}; they are named like {next(all_cases()).label!r}.")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    work = args.work.absolute()
    made, refused = make_cases(cases, work)
    checks = [CHECKS[name] for name in args.checks]
    pairs = [(check, case) for check in checks for case, planned in made if check.suits(case, planned.output)]
    run_checks(pairs, work, args.venvs.absolute())
    judged = [judge(case, planned, args.checks, work) for case, planned in made]
    if args.store:
        store([*refused, *(row for row, _ in judged)])
    if broken := sum(count for _, count in judged):
        sys.exit(f"{broken} checks do worse than plan says.")


if __name__ == "__main__":
    main()
