"""Saves a randomly initialized Llama with a byte tokenizer, to train where no hub is reachable."""

import argparse
from pathlib import Path

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory

    torch.manual_seed(0)
    tokenizer = transformers.ByT5Tokenizer()  # It needs no vocabulary file.
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=6,
        num_attention_heads=8,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


if __name__ == "__main__":
    main()
