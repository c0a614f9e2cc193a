"""Rewrites tests/data/foreign: checkpoints of the real DeepSpeed, and its losses after each.

`make foreign-checkpoints` runs it on 2 ranks.
"""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch.distributed as dist
import transformers

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests/python"))
foreign: Any = importlib.import_module("support.foreign")


def compute_state_checksums(engine: Any) -> dict[str, dict[str, int]]:
    """Returns the checksums of each trainable parameter's state, as DeepSpeed gathers it."""
    # At stages 1 and 2, DeepSpeed links only the first group's moments to their parameters.
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
    checksums = {}
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad:
            continue
        state = {"master": deepspeed.utils.safe_get_full_fp32_param(parameter)}
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
        checksums[name] = {key: foreign.compute_checksum(value) for key, value in state.items()}
    return checksums


def write_engine_checkpoint(case: str) -> dict[str, Any]:
    model = foreign.TiedModel(seed=0)
    config = foreign.create_config(case)
    if case == "zero2-fp16":
        config["zero_optimization"]["parameter_alignment"] = True  # Pads each parameter.
    groups = foreign.create_groups(model)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    foreign.train_steps(engine, foreign.SAVED_STEP)
    engine.save_checkpoint(
        case,
        client_state=foreign.CLIENT_STATE,
        exclude_frozen_parameters=case.endswith("no-frozen"),
    )
    expected = {"skipped_steps": engine.skipped_steps}
    # DeepSpeed's accessors ignore the round-robin order, so only the losses verify that case.
    if not config["zero_optimization"].get("round_robin_gradients"):
        expected["checksums"] = compute_state_checksums(engine)
    expected |= foreign.train_steps(engine, foreign.RESUMED_STEPS)
    engine.destroy()
    return expected


def write_trainer_checkpoint(case: str) -> dict[str, Any]:
    options = foreign.create_trainer_options(case, deepspeed=foreign.create_trainer_config())
    trainer = transformers.Trainer(foreign.create_llama(seed=0), **options)
    trainer.train()
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(Path(case, f"checkpoint-{trainer.state.global_step}"))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"loss": losses[foreign.SAVED_STEP :]}


def main() -> None:
    backend: Any = importlib.import_module("deepspeed.comm.torch")
    backend.build_shm_op = lambda: None  # Gloo needs no compiled operator.
    deepspeed.init_distributed()
    # DeepSpeed accepts fp16 only on CPUs with native instructions, but torch emulates them.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    os.chdir(ROOT / "tests/data/foreign")  # The checkpoints then contain only relative paths.
    if dist.get_rank() == 0:
        for directory in filter(Path.is_dir, Path().iterdir()):
            shutil.rmtree(directory)
    dist.barrier()
    expected = {case: write_engine_checkpoint(case) for case in foreign.CASES}
    expected["trainer-zero2"] = write_trainer_checkpoint("trainer-zero2")
    if dist.get_rank() == 0:
        Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        for pattern in ("*.py", "training_args.bin"):
            for path in list(Path().rglob(pattern)):
                path.unlink()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
