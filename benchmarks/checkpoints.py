"""Times saves and loads of a Llama-shaped model, relative to the measured disk bandwidth."""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import shardline
from shardline import _native

REPEAT_COUNT = 3
CASES = {
    "stage 2, optimizer in RAM": (2, {"optimizer": "cpu"}),
    "stage 3, no offload": (3, {}),
    "stage 3, all on NVMe": (3, {"optimizer": "nvme", "parameters": "nvme"}),
}
TITLES = ("save, ms", "async, ms", "of save", "load, ms", "GB/s", "of disk", "first load")


def create_model(width: int, layer_count: int) -> nn.Module:
    settings: dict[str, Any] = {"hidden_size": width, "intermediate_size": 11 * width // 4}
    settings.update(num_hidden_layers=layer_count, num_attention_heads=width // 64)
    model: nn.Module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    return model.bfloat16()


def run_step(model: nn.Module, engine: shardline.Engine) -> None:
    tokens = torch.zeros(1, 2, dtype=torch.long)
    engine.backward(model(tokens, labels=tokens).loss)
    engine.step()


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_round(model: nn.Module, engine: shardline.Engine, directory: Path) -> list[float]:
    """Returns the seconds of a save, an asynchronous save's call and a load, and the read rate.

    The asynchronous save follows step() at once, while the update may still be running. Each save
    goes to a new directory, and all files bypass the page cache.
    """
    shutil.rmtree(directory / "saved", ignore_errors=True)
    run_step(model, engine)
    engine.synchronize()
    save_seconds = time_call(lambda: engine.save(directory / "blocking"))
    shutil.rmtree(directory / "blocking")
    run_step(model, engine)
    start = time.perf_counter()
    handle = engine.save(directory / "saved", blocking=False)
    call_seconds = time.perf_counter() - start
    handle.wait()
    read_rate = _native.probe_drive(directory)["read"]
    return [save_seconds, call_seconds, time_load(engine, directory / "saved"), read_rate]


def time_load(engine: shardline.Engine, checkpoint: Path) -> float:
    return time_call(lambda: engine.load(checkpoint)) + time_call(engine.synchronize)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swap", default=".", help="a directory on the drive to use")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    args = parser.parse_args()

    print(f"\n{'checkpoints':<28}" + "".join(f"{title:>11}" for title in TITLES))
    for name, (stage, offload) in CASES.items():
        with tempfile.TemporaryDirectory(dir=args.swap) as directory_name:
            directory = Path(directory_name)
            offload_config = {**offload, "paths": [directory]}
            config = {"device": "cpu", "zero": {"stage": stage}, "offload": offload_config}
            model = create_model(args.width, args.layers)
            engine = shardline.Engine(model, config)
            rounds = [time_round(model, engine, directory) for _ in range(REPEAT_COUNT)]
            engine.close()
            engine = shardline.Engine(create_model(args.width, args.layers), config)
            first_load = time_load(engine, directory / "saved")
            engine.close()
            size = sum(path.stat().st_size for path in (directory / "saved").iterdir())
        save, call, load, read_rate = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name:<28}{save * 1e3:>11.0f}{call * 1e3:>11.1f}{call / save:>11.1%}"
            f"{load * 1e3:>11.0f}{size / load / 1e9:>11.2f}{size / load / read_rate:>11.0%}"
            f"{size / first_load / read_rate:>11.0%}"
        )
    print(f"A checkpoint has {size / 1e9:.2f} GB. The disk reads {read_rate / 1e9:.2f} GB/s.")


if __name__ == "__main__":
    main()
