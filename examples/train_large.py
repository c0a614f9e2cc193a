"""Trains a Llama of 1.57 billion parameters from scratch, with all of its state on disk."""

import argparse
import ctypes
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import shardline

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "zero3-nvme-all.yaml"
M_MMAP_THRESHOLD = -3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--length", type=int, default=64, help="bytes of text in a step")
    args = parser.parse_args()

    # glibc would keep a few hundred MB of freed gradients. This has it return each tensor of 1 MiB.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    transformers.logging.set_verbosity_error()
    shape = transformers.LlamaConfig(
        hidden_size=1536,
        intermediate_size=4608,
        num_attention_heads=12,
        num_hidden_layers=args.layers,
        use_cache=False,
    )
    with torch.device("meta"):  # The engine initializes it, one block at a time.
        model = transformers.LlamaForCausalLM(shape)
    model.gradient_checkpointing_enable()
    engine = shardline.Engine(model, args.config)
    say = print if engine.rank == 0 else lambda *_: None
    say(f"{model.num_parameters() / 1e9:.2f} billion parameters")

    text = torch.tensor(list("".join(topics.values()).encode()))
    batches = text.split(args.length)[engine.rank :: engine.world_size]
    for step, batch in enumerate(batches[: args.steps], start=1):
        start = time.perf_counter()
        tokens = batch[None].to(engine.device)
        loss = model(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        say(f"step {step}: loss {loss.item():.3f}, {time.perf_counter() - start:.1f} s")

    engine.synchronize()
    state = 14 * model.num_parameters() / engine.world_size  # Weight, gradient and 10 of Adam's.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    say(f"a rank's training state in bf16: {state / 1e9:.1f} GB")
    say(f"its peak resident memory: {peak / 1e9:.2f} GB")
    engine.close()


if __name__ == "__main__":
    try:
        main()
    except shardline.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
