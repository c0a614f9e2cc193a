"""Measures how much of an NVMe step overlaps with compute. Layers sleep to simulate a GPU."""

import argparse
import statistics
import time
from typing import Any

import torch
from torch import nn

import shardline

LAYER_COUNT = 32
WIDTH = 2048


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, layer: "Layer") -> torch.Tensor:
        ctx.layer = layer
        time.sleep(layer.seconds)
        return x + weight[0, 0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        time.sleep(2 * ctx.layer.seconds)
        return gradients[0], ctx.layer.gradient.detach(), None


class Layer(nn.Module):
    def __init__(self, gradient: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(gradient.clone())
        self.gradient = gradient
        self.seconds = 0.0

    def forward(self, x: torch.Tensor) -> Any:
        return Sleep.apply(x, self.weight, self)


def create_model() -> nn.Sequential:
    gradient = torch.randn(WIDTH, WIDTH).bfloat16()
    return nn.Sequential(*(Layer(gradient) for _ in range(LAYER_COUNT)))


def time_compute(model: nn.Module) -> tuple[float, float]:
    start = time.perf_counter()
    loss = model(torch.zeros(()))
    middle = time.perf_counter()
    loss.backward()
    model.zero_grad()
    return middle - start, time.perf_counter() - middle


def time_disk(model: nn.Module, engine: shardline.Engine) -> float:
    engine.backward(model(torch.zeros(())))
    start = time.perf_counter()
    engine.step()
    engine.synchronize()
    return time.perf_counter() - start


def time_iteration(model: nn.Module, engine: shardline.Engine, iteration_count: int = 3) -> float:
    """Measures steady state: timing starts and stops just after an update is launched."""
    engine.backward(model(torch.zeros(())))
    engine.step()
    start = time.perf_counter()
    for _ in range(iteration_count):
        engine.backward(model(torch.zeros(())))
        engine.step()
    elapsed = time.perf_counter() - start
    engine.synchronize()
    return elapsed / iteration_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swap", default=".", help="a directory on the drive to use")
    args = parser.parse_args()

    titles = ("forward", "backward", "disk", "ideal", "iteration", "ratio")
    print(f"\n{'sleeping layers, ms':<28}" + "".join(f"{title:>10}" for title in titles))
    plain = create_model()
    for stage, parameters in ((2, "none"), (3, "nvme")):
        model = create_model()
        offload = {"optimizer": "nvme", "parameters": parameters, "paths": [args.swap]}
        config = {"device": "cpu", "zero": {"stage": stage}, "max_grad_norm": 1, "offload": offload}
        engine = shardline.Engine(model, config)
        median_disk_seconds = statistics.median(time_disk(model, engine) for _ in range(5))
        for compute_ratio in (0.5, 1.0, 2.0):
            for layer in (*model, *plain):
                layer.seconds = compute_ratio * median_disk_seconds / LAYER_COUNT
            rows = [
                (*time_compute(plain), time_disk(model, engine), time_iteration(model, engine))
                for _ in range(3)
            ]
            forward, backward, disk, iteration = map(statistics.median, zip(*rows, strict=True))
            ideal = backward + max(forward, disk)
            times = "".join(
                f"{t * 1e3:>10.0f}" for t in (forward, backward, disk, ideal, iteration)
            )
            print(
                f"{f'stage {stage}, parameters {parameters}':<28}{times}{iteration / ideal:>10.2f}"
            )
        engine.close()


if __name__ == "__main__":
    main()
