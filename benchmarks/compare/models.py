"""The models and data, which are deterministic across processes."""

from dataclasses import dataclass, field
from typing import Any

import peft
import torch
import transformers
from transformers.initialization import no_init_weights

LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
# Below every workload's gradient norm, so that every step is clipped.
MAX_GRAD_NORM = 0.01
# Low enough that no fp16 step is skipped.
LOSS_SCALE_POWER = 8


@dataclass(frozen=True)
class BatchShape:
    """The data of one optimizer step on one rank."""

    token_count: int  # In each micro-batch. A multiple of the workload's sequence length.
    micro_batch_count: int = 1


@dataclass(frozen=True)
class Workload:
    title: str
    architecture: str
    sizes: dict[str, Any] = field(default_factory=dict)
    sequence_length: int = 128
    micro_batch_count: int = 1
    dtype: torch.dtype = torch.bfloat16
    lora_rank: int = 0


def _create_sizes(
    width: int,
    intermediate_size: int,
    layer_count: int,
    vocabulary_size: int,
    head_size: int = 64,
    **options: Any,
) -> dict[str, Any]:
    head_count = max(width // head_size, 4)
    return {
        "hidden_size": width,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "num_key_value_heads": head_count,
        "vocab_size": vocabulary_size,
        **options,
    }


_SMALL = _create_sizes(512, 1408, 8, 16000)
WORKLOADS = {
    "gpt2": Workload("GPT-2 124M", "gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    "llama": Workload("Llama 400M", "llama", _create_sizes(1024, 2816, 26, 32000)),
    "llama-1b": Workload(
        "Llama 1.2B",
        "llama",
        _create_sizes(2048, 5632, 20, 32000, head_size=128),
        sequence_length=2048,
    ),
    "tiny": Workload(
        "24 layers of width 64", "llama", _create_sizes(64, 128, 24, 1000), sequence_length=16
    ),
    "vocabulary": Workload(
        "Vocabulary of 256,000",
        "llama",
        _create_sizes(256, 704, 4, 256000, tie_word_embeddings=True),
    ),
    "tensors": Workload(
        "2,019 small tensors", "llama", _create_sizes(64, 128, 224, 1000), sequence_length=16
    ),
    "moe": Workload("MoE, 2 of 8 experts", "mixtral", _create_sizes(384, 1024, 4, 8000)),
    "lora": Workload("LoRA, rank 32", "llama", _SMALL, lora_rank=32),
    "accumulation": Workload("4 micro-batches", "llama", _SMALL, micro_batch_count=4),
    # Few tokens, since most CPUs multiply fp16 matrices slowly.
    "fp16": Workload("fp16", "llama", _SMALL, sequence_length=8, dtype=torch.float16),
    "long": Workload(
        "2,048 tokens", "llama", _create_sizes(512, 1408, 2, 8000), sequence_length=2048
    ),
    "smoke": Workload("Smoke test", "llama", _create_sizes(256, 512, 2, 4000), sequence_length=16),
    # Small enough for a whole sweep on a CPU that has no bf16 instructions.
    "sweep-smoke": Workload(
        "Smoke test", "llama", _create_sizes(128, 256, 2, 256), sequence_length=4
    ),
}


def _allocate_model(workload: Workload) -> Any:
    config = transformers.AutoConfig.for_model(
        workload.architecture, use_cache=False, **workload.sizes
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=workload.dtype)
    model.tie_weights()
    if workload.lora_rank:
        lora = peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear")
        model = peft.inject_adapter_in_model(lora, model)
    return model.train()


def count_parameters(workload: Workload) -> tuple[int, int]:
    """The numbers of all parameters and of the trained ones."""
    with torch.device("meta"):
        parameters = list(_allocate_model(workload).parameters())
    return sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)


@torch.no_grad()
def build_model(workload: Workload, device: torch.device) -> Any:
    """Fills the matrices from one block of noise, since sampling every weight takes seconds."""
    with device:
        model = _allocate_model(workload)
    generator = torch.Generator().manual_seed(0)
    # The length is prime, so that no two rows of a matrix are equal.
    noise = (0.02 * torch.randn(1_000_003, generator=generator)).to(device, workload.dtype)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.fill_(0 if name.endswith("bias") else 1)
            continue
        for chunk in parameter.view(-1).split(len(noise)):
            start = int(torch.randint(len(noise) - len(chunk) + 1, (), generator=generator))
            chunk.copy_(noise[start : start + len(chunk)])
    return model


def generate_micro_batches(
    workload: Workload, shape: BatchShape, vocabulary_size: int, step: int, rank: int
) -> torch.Tensor:
    """A step's micro-batches. Tokens follow Zipf's law, so the loss falls from the first step."""
    generator = torch.Generator().manual_seed(step << 16 | rank)
    uniform = torch.rand(shape.micro_batch_count, shape.token_count, generator=generator)
    tokens = torch.pow(vocabulary_size, uniform).long() - 1
    return tokens.view(shape.micro_batch_count, -1, workload.sequence_length)
