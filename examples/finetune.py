"""Fine-tunes a Hugging Face language model on a text. Run it alone or under torchrun."""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

import shardline

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "zero3-nvme.yaml"
HELD_OUT_SEQUENCES = 32


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a directory"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own manual)")
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG)
    parser.add_argument("--steps", type=positive, default=60)
    parser.add_argument("--batch", type=positive, default=2, help="sequences for each rank")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a sequence")
    parser.add_argument("--output", type=Path, help="a directory to save the trained model in")
    return parser.parse_args()


def split_text(
    tokenizer: transformers.PreTrainedTokenizerBase, path: Path | None, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences to train on, and some from the last tenth of the text that are held out."""
    if path is None:
        # The manual's topics overlap, and a repeated paragraph would leak into the held-out part.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    else:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    tokens = torch.tensor(tokenizer(text).input_ids)
    count = len(tokens) // length
    if count < 2:
        sys.exit(f"The text has {len(tokens)} tokens but needs {2 * length}. Lower --length.")
    sequences = tokens[: count * length].view(count, length)
    held_out = max(1, count // 10)
    return sequences[:-held_out], sequences[-held_out:][:HELD_OUT_SEQUENCES]


def mean_over_ranks(value: float) -> float:
    total = torch.tensor(value)
    if dist.is_initialized():
        dist.all_reduce(total)
        total /= dist.get_world_size()
    return total.item()


@torch.no_grad()
def evaluate(
    model: transformers.PreTrainedModel, engine: shardline.Engine, sequences: torch.Tensor
) -> float:
    # At stage 3 a forward pass involves all ranks, so each makes the same number of them.
    model.eval()
    order = torch.arange(-(-len(sequences) // engine.world_size) * engine.world_size)
    own = sequences[order[engine.rank :: engine.world_size] % len(sequences)].to(engine.device)
    losses = [model(batch, labels=batch).loss.item() * len(batch) for batch in own.split(4)]
    return mean_over_ranks(sum(losses) / len(own))


def disk_bytes(engine: shardline.Engine) -> int:
    stats = engine.stats()
    return int(stats["disk_read_bytes"] + stats["disk_written_bytes"])


def train(
    model: transformers.PreTrainedModel,
    engine: shardline.Engine,
    sequences: torch.Tensor,
    args: argparse.Namespace,
) -> None:
    model.train()
    shuffled = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    order = shuffled[torch.arange(args.steps * engine.world_size * args.batch) % len(sequences)]
    batches = order.view(args.steps, engine.world_size, args.batch)[:, engine.rank]

    start, bytes_before = time.perf_counter(), disk_bytes(engine)
    bar = tqdm(batches, unit="step", disable=engine.rank != 0)
    for done, indices in enumerate(bar, start=1):
        batch = sequences[indices].to(engine.device)
        loss = model(batch, labels=batch, use_cache=False).loss
        engine.backward(loss)
        engine.step()

        # Rank 0's loss, and its rates since the start, scaled up to all ranks.
        per_second = engine.world_size / (time.perf_counter() - start)
        tokens = done * batch.numel() * per_second
        disk = (disk_bytes(engine) - bytes_before) * per_second / 1e9
        bar.set_postfix_str(
            f"loss {loss.item():.3f}, {tokens:.0f} tokens/s, disk {disk:.2f} GB/s", refresh=False
        )


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "MASTER_ADDR" in os.environ:
        dist.init_process_group("gloo")  # Only to average the held-out loss.

    try:
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)  # Better to fail before training.
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        shape = transformers.AutoConfig.from_pretrained(args.model)
    except OSError as error:
        sys.exit(f"Cannot start. Check --model and --output: {error}")
    if args.length > getattr(shape, "max_position_embeddings", args.length):
        sys.exit(f"{args.model} has {shape.max_position_embeddings} positions. Lower --length.")
    training, held_out = split_text(tokenizer, args.text, args.length)
    model, engine = shardline.from_pretrained(
        args.model, args.config, model_class=transformers.AutoModelForCausalLM
    )
    torch.manual_seed(engine.rank)
    say = print if engine.rank == 0 else lambda *_: None

    say(f"{args.model}: {model.num_parameters() / 1e6:.0f}M parameters")
    say(f"ranks: {engine.world_size}, device: {engine.device}")
    say(f"held-out loss before: {evaluate(model, engine, held_out):.3f}")
    train(model, engine, training, args)
    say(f"held-out loss after:  {evaluate(model, engine, held_out):.3f}")

    engine.close(gather=args.output is not None)
    if args.output and engine.rank == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        say(f"saved to {args.output}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except shardline.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
