"""Fine-tunes a language model on Python's manual with TRL's SFTTrainer.

torchrun --nproc-per-node 2 examples/trl_sft.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import torch
import trl

import shardline.hf

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "trainer.yaml"


class SFTTrainer(shardline.hf.TrainerMixin, trl.SFTTrainer):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a directory"
    )
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="trainer_output/sft", help="a directory for the result")
    options = parser.parse_args()

    args = trl.SFTConfig(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        max_length=64,
        logging_steps=5,
        use_cpu=not torch.cuda.is_available(),
    )
    data = datasets.Dataset.from_dict({"text": [text[:1000] for text in topics.values()]})

    trainer = SFTTrainer(options.model, args, train_dataset=data, shardline=options.config)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
