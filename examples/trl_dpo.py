"""Teaches a model to prefer polite answers with TRL's DPOTrainer. Its reference is sharded too.

torchrun --nproc-per-node 2 examples/trl_dpo.py
"""

import argparse
from pathlib import Path

import datasets
import torch
import trl

import shardline.hf

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "trainer.yaml"


class DPOTrainer(shardline.hf.TrainerMixin, trl.DPOTrainer):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a directory"
    )
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="trainer_output/dpo", help="a directory for the result")
    options = parser.parse_args()

    args = trl.DPOConfig(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-5,
        logging_steps=5,
        use_cpu=not torch.cuda.is_available(),
    )
    pairs = [
        {"prompt": f"What is {a} + {b}?", "chosen": f" It is {a + b}.", "rejected": " Go away."}
        for a in range(10)
        for b in range(10)
    ]
    data = datasets.Dataset.from_list(pairs)

    trainer = DPOTrainer(options.model, args=args, train_dataset=data, shardline=options.config)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
