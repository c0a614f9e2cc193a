"""A DeepSpeed config and training loop for the small models."""

import shardline
from support.models import Batch, compute_net_loss
from support.ranks import DEFAULTS

ADAM = DEFAULTS["optimizer"]
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}}


def create_config(stage=2, accumulation_steps=2, **overrides):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation_steps,
        "gradient_clipping": 0.25,
        "zero_optimization": {"stage": stage},
        "optimizer": {"type": "AdamW", "params": ADAM},
        "shardline": {key: value for key, value in DEFAULTS.items() if key != "optimizer"},
        **overrides,
    }


def initialize_engine(rank, model, config, **arguments):
    result = shardline.initialize(model=model, config=config, **arguments)
    rank.register_for_cleanup(result[0].core)
    return result


def run_micro_batches(engine, micro_batch_count):
    """Returns the losses. `engine.micro_steps` selects each batch."""
    losses = []
    for _ in range(micro_batch_count):
        loss = compute_net_loss(engine, Batch(engine.global_rank, engine.micro_steps))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses
