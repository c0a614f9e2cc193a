"""The models, data and configs of the DeepSpeed checkpoints in tests/data/foreign.

scripts/write_foreign_checkpoints.py trains them with DeepSpeed, and the tests resume them here.
"""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY_SIZE = 11
GLOBAL_BATCH_SIZE = 6  # Of a micro-batch. Divisible by 1, 2 and 3 ranks.
ACCUMULATION_STEPS = 2
SAVED_STEP = 4
RESUMED_STEPS = 4
CLIENT_STATE = {"epoch": 3, "offsets": [5, 8]}

_BF16 = {"bf16": {"enabled": True}}
# The scale grows in the last step, because DeepSpeed unscales that step by the new scale.
_FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 5}}
# In fp16. The checkpoint has skipped steps, a reduced loss scale and an exhausted hysteresis.
_OVERFLOW_STEPS = (0, 1)
CASES: dict[str, dict[str, Any]] = {
    "zero1-fp32": {"zero_optimization": {"stage": 1}},
    "zero2-fp32": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "zero3-fp32": {"zero_optimization": {"stage": 3, "sub_group_size": 30}},
    "zero1-bf16": {
        "zero_optimization": {"stage": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
        **_BF16,
    },
    "zero2-fp16": {"zero_optimization": {"stage": 2}, **_FP16},
    "zero3-bf16": {"zero_optimization": {"stage": 3}, **_BF16},
    "zero2-no-frozen": {"zero_optimization": {"stage": 2}},
}


class TiedModel(nn.Module):
    """Has tied weights, a frozen layer, a buffer, and sizes that no world size divides."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 5)
        self.up = nn.Linear(5, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.down = nn.Linear(7, 5)
        self.head = nn.Linear(5, VOCABULARY_SIZE, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("permutation", torch.randperm(VOCABULARY_SIZE))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.frozen(self.up(self.embedding(tokens)).tanh()).tanh()
        logits = self.head(self.down(hidden)).float()
        return nn.functional.cross_entropy(logits, self.get_buffer("permutation")[tokens])


def create_groups(model: nn.Module) -> list[dict[str, Any]]:
    trainable = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trainable if p.dim() > 1]},
        {"params": [p for p in trainable if p.dim() == 1], "weight_decay": 0.0},
    ]


def create_config(case: str) -> dict[str, Any]:
    adam = {"lr": 5e-2, "eps": 1e-4, "weight_decay": 0.1, "torch_adam": True}
    schedule = {"warmup_num_steps": 3, "warmup_max_lr": 5e-2, "total_num_steps": 12}
    config = {
        "train_batch_size": GLOBAL_BATCH_SIZE * ACCUMULATION_STEPS,
        "gradient_accumulation_steps": ACCUMULATION_STEPS,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": adam},
        "scheduler": {"type": "WarmupDecayLR", "params": {**schedule, "warmup_min_lr": 1e-2}},
        **CASES[case],
    }
    config["zero_optimization"] = {**CASES[case]["zero_optimization"], "reduce_bucket_size": 1000}
    return config


def create_batch(index: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(index)
    return torch.randint(VOCABULARY_SIZE, (GLOBAL_BATCH_SIZE,), generator=generator)


def train_steps(engine: Any, step_count: int) -> dict[str, list[float]]:
    """Returns each micro-batch's loss over all ranks, learning rate, and next loss scale."""
    log: dict[str, list[float]] = {"loss": [], "lr": [], "loss_scale": []}
    first_index = engine.global_steps * ACCUMULATION_STEPS
    for index in range(first_index, first_index + step_count * ACCUMULATION_STEPS):
        loss = engine(create_batch(index).chunk(dist.get_world_size())[dist.get_rank()])
        mean_loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean_loss)
        log["loss"].append(mean_loss.item())
        log["lr"].append(engine.optimizer.param_groups[0]["lr"])
        overflows = engine.fp16_enabled() and engine.global_steps in _OVERFLOW_STEPS
        engine.backward(loss * 1e9 if overflows else loss)
        engine.step()
        log["loss_scale"].append(engine.optimizer.cur_scale if engine.fp16_enabled() else 1.0)
    return log


def compute_checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().float().numpy().tobytes())


def create_llama(seed: int) -> Any:
    import transformers

    torch.manual_seed(seed)
    sizes: Any = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=VOCABULARY_SIZE, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


def create_trainer_config() -> dict[str, Any]:
    adam = {"lr": "auto", "eps": "auto", "weight_decay": "auto", "torch_adam": True}
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": adam},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    }


def create_trainer_options(output_directory: str, **overrides: Any) -> dict[str, Any]:
    """Returns a Trainer's `args` and `train_dataset`, with the same batches at any world size."""
    import transformers

    step_count = SAVED_STEP + RESUMED_STEPS
    shape = (GLOBAL_BATCH_SIZE * step_count, 5)
    tokens = torch.randint(VOCABULARY_SIZE, shape, generator=torch.Generator().manual_seed(1))
    values: Any = {
        "per_device_train_batch_size": GLOBAL_BATCH_SIZE // dist.get_world_size(),
        "max_steps": step_count,
        "learning_rate": 2e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_steps": SAVED_STEP,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return {
        "args": transformers.TrainingArguments(output_directory, **{**values, **overrides}),
        "train_dataset": [{"input_ids": row, "labels": row} for row in tokens],
    }
