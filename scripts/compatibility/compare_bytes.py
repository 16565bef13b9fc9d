"""Compare the weights that this working tree writes with another commit's, byte for byte, for every method.

    python scripts/compatibility/compare_bytes.py [COMMIT] [--only refined-moe awq-dense]

A move or a rename must leave them equal. The jobs use only `rayquant.quantize`, so the two trees may be laid out
differently. A commit's hashes are kept in the repository's git folder, and computed only once.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
Hashes = dict[str, str]
"""By the name of a tensor or of a key of the config."""

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "llama"},
    # A dense layer, then one with routed experts and a shared expert.
    "moe": {
        "model_type": "qwen2_moe",
        "mlp_only_layers": [0],
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}
# A case's name ends with its model's.
CASES: dict[str, dict[str, Any]] = {
    "refined-moe": {"group_size": 32},
    "gptq-moe": {"method": "gptq", "group_size": 32, "bits": 3, "asymmetric": True, "format": "gptq-v2"},
    "awq-moe": {"method": "awq", "group_size": 64, "asymmetric": True, "format": "awq"},
    "rtn-moe": {"method": "rtn", "group_size": 32, "head_bits": 8},
    "tuned-moe": {"method": "tuned", "group_size": 32, "added_tokens": 0},
    "fp8-moe": {"method": "rtn", "format": "compressed-tensors-fp8"},
    "refined-dense": {"group_size": -1, "bits": 8, "adapter_rank": 4},
    "paroquant-dense": {"method": "paroquant", "group_size": 32},
    "qqq-dense": {"method": "qqq", "group_size": 128},
}


def save_model(name: str, folder: Path) -> None:
    """Random weights, with outliers in the norms so that channel scales matter."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**MODELS[name], **_SIZES)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for key, tensor in model.named_parameters():
        if "layernorm" in key:
            tensor[3::50] += 8
    model.save_pretrained(folder)


def save_rows(path: Path) -> None:
    """Of mixed lengths, and enough for several shards."""
    import torch

    random = torch.Generator().manual_seed(0)
    lengths = [128] * 36 + [3, 64, 17]
    rows = [torch.randint(256, [length], generator=random).tolist() for length in lengths]
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def hashes_of(out: Path) -> Hashes:
    from safetensors import deserialize

    config = json.loads((out / "config.json").read_text())
    contents = {"quantization_config": json.dumps(config["quantization_config"], sort_keys=True).encode()}
    for file in out.rglob("*.safetensors"):
        for key, tensor in deserialize(file.read_bytes()):
            contents[key] = f"{tensor['dtype']}{tensor['shape']}".encode() + tensor["data"]
    return {key: hashlib.sha256(content).hexdigest() for key, content in contents.items()}


def run_cases(cases: list[str], address: str) -> None:
    """With whichever rayquant is on the path. Each case's hashes go to a file in the current folder."""
    import rayquant

    save_rows(Path("rows.jsonl"))
    for model in MODELS:
        save_model(model, Path(model))
    for case in cases:
        model = Path(case.rpartition("-")[2]).resolve()
        out = Path(case).resolve()
        rayquant.quantize(model, out, calibration="rows.jsonl", address=address, workers=1, threads=1, **CASES[case])
        Path(f"{case}.json").write_text(json.dumps(hashes_of(out)))


def hashes_in_tree(tree: Path, cases: list[str]) -> dict[str, Hashes]:
    """One Ray serves all the cases. Its workers inherit the path to `tree`."""
    sys.path.append(str(ROOT / "scripts"))
    from local_cluster import local_cluster

    os.environ |= {"PYTHONPATH": str(tree), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as scratch, local_cluster(num_cpus=2) as cluster:
        command = [sys.executable, __file__, "--join", cluster.address, "--only", *cases]
        subprocess.run(command, cwd=scratch, check=True)
        return {case: json.loads(Path(scratch, f"{case}.json").read_text()) for case in cases}


def hashes_at_commit(commit: str, cases: list[str]) -> dict[str, Hashes]:
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
    inputs = Path(__file__).read_text() + version("torch") + version("transformers")
    git_folder = Path(_git("rev-parse", "--path-format=absolute", "--git-common-dir"))
    cache = git_folder / "compare-bytes" / f"{commit}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    cache.mkdir(parents=True, exist_ok=True)
    if missing := [case for case in cases if not (cache / case).exists()]:
        with tempfile.TemporaryDirectory() as tree:
            _git("archive", f"--output={tree}/commit.tar", commit, "rayquant", "configs")
            subprocess.run(["tar", "-xf", "commit.tar"], cwd=tree, check=True)
            for case, hashes in hashes_in_tree(Path(tree), missing).items():
                (cache / case).write_text(json.dumps(hashes))
    return {case: json.loads((cache / case).read_text()) for case in cases}


def hashes_in_working_tree(cases: list[str]) -> dict[str, Hashes]:
    """From a copy, so that files can be edited meanwhile."""
    with tempfile.TemporaryDirectory() as tree:
        shutil.copytree(ROOT / "rayquant", Path(tree, "rayquant"))
        return hashes_in_tree(Path(tree), cases)


def differences(before: Hashes, after: Hashes) -> list[str]:
    return sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--join", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.join:
        run_cases(arguments.only, arguments.join)
        return 0
    before = hashes_at_commit(arguments.commit, arguments.only)
    after = hashes_in_working_tree(arguments.only)
    changed = {case: differences(before[case], after[case]) for case in arguments.only}
    for case, keys in changed.items():
        print(f"{case}: {len(keys)} of {len(after[case])} differ, such as {keys[0]}" if keys else f"{case}: same bytes")
    return int(any(changed.values()))


if __name__ == "__main__":
    sys.exit(main())
