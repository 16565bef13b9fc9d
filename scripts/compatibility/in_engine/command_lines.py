"""A model card's commands: the engines' own parsers on its command lines, and its Python as it stands."""

import argparse
import os


def prepare(architectures: set[str]) -> None:
    pass


def run(trial: dict) -> dict:
    if trial["program"] == "python":
        import libraries  # noqa: F401

        os.chdir(trial["parent"])
        names: dict = {}
        exec(trial["code"], names)
        return {"has_model": "model" in names}

    if trial["program"] == "vllm serve":
        from vllm.entrypoints.cli.serve import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        return {"ranks": make_arg_parser(FlexibleArgumentParser()).parse_args(trial["arguments"]).tensor_parallel_size}

    from sglang_loader import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return {"ranks": parser.parse_args(trial["arguments"]).tp_size}
