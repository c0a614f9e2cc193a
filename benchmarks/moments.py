"""Trains with fp32 and with 8-bit moments, and prints the held-out loss curve of each."""

import argparse
import statistics

import torch
from byte_llama import create_byte_llama, load_python_docs

import shardline

EVALUATION_COUNT = 6


def compute_loss_curve(moments: str, seed: int, step_count: int) -> list[float]:
    torch.manual_seed(seed)
    held_out, training = load_python_docs(64)
    model = create_byte_llama(width=128, layer_count=4)
    config = {
        "optimizer": {"lr": 2e-3, "moments": moments},
        "schedule": {"type": "cosine", "warmup_steps": step_count // 10, "total_steps": step_count},
        "max_grad_norm": 1.0,
    }
    engine = shardline.Engine(model, config)
    held_out, training = held_out.to(engine.device), training.to(engine.device)
    losses = []
    for step, indices in enumerate(torch.randint(len(training), (step_count, 8)), start=1):
        engine.backward(model(training[indices], labels=training[indices]).loss)
        engine.step()
        if step % (step_count // EVALUATION_COUNT) == 0:
            with torch.no_grad():
                losses.append(model(held_out, labels=held_out).loss.item())
    engine.close()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    print(
        f"{'step':<14}",
        *(f"{args.steps // EVALUATION_COUNT * (i + 1):>7}" for i in range(EVALUATION_COUNT)),
    )
    for moments in ("fp32", "int8"):
        curves = [compute_loss_curve(moments, seed, args.steps) for seed in range(args.seeds)]
        means = (f"{statistics.mean(column):>7.3f}" for column in zip(*curves, strict=True))
        final_losses = ", ".join(f"{losses[-1]:.3f}" for losses in curves)
        print(f"{moments + ', mean':<14}", *means, f"  final loss per seed: {final_losses}")


if __name__ == "__main__":
    main()
