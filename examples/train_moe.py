"""Trains a small Mixtral from scratch, with its experts shared out among the ranks.

torchrun --nproc-per-node 4 examples/train_moe.py
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import shardline

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "moe-nvme.yaml"
EXPERTS = 8
SEQUENCES = 4  # For each rank and step.
LENGTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", type=Path, help="a directory to save the trained model in")
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shape = transformers.MixtralConfig(
        vocab_size=256,  # A token is a byte.
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        output_router_logits=True,  # Adds the loss that balances the experts' loads.
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(shape)
    engine = shardline.Engine(model, args.config)
    say = print if engine.rank == 0 else lambda *_: None
    own = EXPERTS // engine.expert_size
    say(f"each of {engine.world_size} ranks holds {own} of {EXPERTS} experts")

    text = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH, LENGTH)
    torch.manual_seed(engine.rank)
    for step in range(1, args.steps + 1):
        tokens = text[torch.randint(len(text), (SEQUENCES,))].to(engine.device)
        loss = model(tokens, labels=tokens).loss
        engine.backward(loss)
        report = engine.step()
        if step in (1, args.steps) or step % 10 == 0:
            say(f"step {step}: loss {loss.item():.3f}, gradient norm {report.grad_norm:.2f}")

    engine.synchronize()
    stats = engine.stats()
    say(
        f"rank 0 sent {stats['sent_bytes'] / 1e6:.0f} MB "
        f"and wrote {stats['disk_written_bytes'] / 1e6:.0f} MB to disk"
    )
    engine.close(gather=args.output is not None)
    if args.output and engine.rank == 0:
        model.save_pretrained(args.output)
        say(f"saved to {args.output}")


if __name__ == "__main__":
    try:
        main()
    except shardline.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
