"""Trains a LoRA adapter with the Hugging Face Trainer. No rank ever holds the full model.

torchrun --nproc-per-node 2 examples/trainer_lora.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import shardline.hf

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "trainer.yaml"
LENGTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a directory"
    )
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--output", default="trainer_output/lora", help="a directory for the result"
    )
    options = parser.parse_args()

    args = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=5,
        use_cpu=not torch.cuda.is_available(),
    )
    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model, engine = shardline.hf.from_pretrained(
        options.model, options.config, args, prepare=lambda base: peft.get_peft_model(base, lora)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer("".join(topics.values()), verbose=False).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]

    trainer = shardline.hf.Trainer(model, args, train_dataset=rows, shardline=engine)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
