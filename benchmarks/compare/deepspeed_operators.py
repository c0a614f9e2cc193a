"""Compiles and loads DeepSpeed's operators. As a program, it compiles those for offload.

This module does not import Shardline, so it can run while Shardline is being built.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

# The operators that offload needs on each device. None contains CUDA code.
_HOST_OPERATORS = ("CPUAdam", "PinMemory", "AsyncIO", "ReflowCPUAdam")
_OFFLOAD_OPERATORS = {"cuda": _HOST_OPERATORS, "cpu": (*_HOST_OPERATORS, "ShareMemComm")}


def import_deepspeed(peers_directory: Path, device: str) -> None:
    """Imports DeepSpeed from `peers_directory` for `device`, without initializing CUDA."""
    sys.path.append(str(peers_directory))
    os.environ["DS_ACCELERATOR"] = device
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(peers_directory / "extensions"))
    # Otherwise each worker would spend seconds on this submodule as it starts.
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def load_all_operators(device: str) -> None:
    """Loads the operators of `make compare`, and compiles those that are missing.

    A GPU's FusedAdam is left to the workers, since building it initializes CUDA.
    """
    names = [*_OFFLOAD_OPERATORS[device], "FusedAdam"] if device == "cpu" else _HOST_OPERATORS
    for builder in map(_create_builder, names):
        if builder.is_compatible():
            builder.load(verbose=False)


def load_compiled_operators(device: str) -> None:
    """Loads the offload operators that have been compiled, so that forked workers inherit them."""
    for builder in map(_create_builder, _OFFLOAD_OPERATORS[device]):
        if Path(os.environ["TORCH_EXTENSIONS_DIR"], builder.name, f"{builder.name}.so").exists():
            builder.load(verbose=False)


def _create_builder(operator_name: str) -> Any:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator().create_op_builder(f"{operator_name}Builder")


def _compile_operator(operator_name: str) -> None:
    # load() would make AsyncIO wait for PinMemory's build. jit_load() compiles it at once, and
    # then fails to import it without PinMemory's symbols. A compiler error is a RuntimeError.
    with contextlib.suppress(ImportError):
        _create_builder(operator_name).jit_load(verbose=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="where DeepSpeed is installed")
    parser.add_argument("--device", choices=("cuda", "cpu"), required=True)
    args = parser.parse_args()
    import_deepspeed(args.peers, args.device)
    names = _OFFLOAD_OPERATORS[args.device]
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("fork")) as pool:
        # A failed build raises only after the others have finished.
        for future in [pool.submit(_compile_operator, name) for name in names]:
            future.result()


if __name__ == "__main__":
    main()
