"""A real training task that needs no download: a byte-level Llama on Python's documentation."""

from pydoc_data.topics import topics
from typing import Any

import torch
import transformers


def load_python_docs(sequence_length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns held-out and training sequences, shuffled with torch's global generator."""
    text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    tokens = torch.tensor(list(text.encode("ascii", "ignore")))
    sequences = tokens[: len(tokens) // sequence_length * sequence_length].view(-1, sequence_length)
    held_out, training = sequences[torch.randperm(len(sequences))].tensor_split([256])
    return held_out, training


def create_byte_llama(width: int, layer_count: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layer_count,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)
