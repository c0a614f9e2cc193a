"""Data, arguments and trainers for the tests of shardline.hf."""

import contextlib
import copy
import os
from unittest import mock

import accelerate
import tokenizers
import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch import nn

import shardline.hf
from support.models import VOCABULARY_SIZE
from support.reference import assert_close

ADAM = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1}

# Corrects the reference: before 5.6, accelerate divides the stock Trainer's loss a second time.
if Version(transformers.__version__) < Version("5.6"):
    accelerate.Accelerator.gradient_accumulation_steps = property(lambda _: 1)


def create_tokenizer():
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY_SIZE)}, unk_token="1")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="0", eos_token="2")


def create_sequences(row_count):
    """The rows have different label counts, which exposes a wrong loss normalization."""
    tokens = torch.randint(
        3, VOCABULARY_SIZE, (row_count, 6), generator=torch.Generator().manual_seed(1)
    )
    rows = [{"input_ids": row, "labels": row.clone()} for row in tokens]
    for index, row in enumerate(rows):
        row["labels"][: index % 4] = -100
    return rows


@contextlib.contextmanager
def patch_launcher_environment(rank):
    """Sets the environment variables from which accelerate reads the rank and the world size."""
    index, world_size = str(rank.index), str(rank.world_size)
    variables = {
        "RANK": index,
        "LOCAL_RANK": index,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
    }
    with mock.patch.dict(os.environ, variables if rank.world_size > 1 else {}):
        yield


def create_arguments(
    rank, directory_name="sharded", cls=transformers.TrainingArguments, **overrides
):
    """With 10 rows per rank, an epoch has accumulation windows of three and two micro-batches."""
    values = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    with patch_launcher_environment(rank):
        return cls(str(rank.directory / directory_name), **{**values, **overrides})


def create_sharding_config(rank, stage=3, tier="none", **sections):
    """Returns a native config that leaves the hyperparameters to the TrainingArguments."""
    return {**rank.create_config(stage, tier), "optimizer": None, **sections}


def create_trainer(rank, model, args, config=None, cls=None, **options):
    """Returns shardline.hf.Trainer on `model`, or without `config` a stock Trainer on a copy."""
    if "train_dataset" not in options:
        options["train_dataset"] = create_sequences(10 * rank.world_size)
    options.setdefault("eval_dataset", create_sequences(5))
    if config is None:
        return (cls or transformers.Trainer)(model=copy.deepcopy(model), args=args, **options)
    trainer = (cls or shardline.hf.Trainer)(model=model, args=args, shardline=config, **options)
    rank.register_for_cleanup(_EngineCloser(trainer))
    return trainer


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.linear(x).float() - labels).square().mean()}


def create_regression_trainer(rank, config, scale=1.0, **overrides):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(4), "labels": torch.full((1,), scale)} for _ in range(10)]
    return create_trainer(
        rank, Regression(), create_arguments(rank, **overrides), config, train_dataset=rows
    )


def save_pretrained_model(rank, model):
    """Saves `model` from rank 0, and returns the directory."""
    model.save_pretrained(rank.directory / "model")
    dist.barrier()
    return str(rank.directory / "model")


def get_logged_values(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same_logs(sharded, stock, keys=("loss", "grad_norm", "learning_rate")):
    for key in keys:
        assert get_logged_values(stock, key), key
        assert_close(
            torch.tensor(get_logged_values(sharded, key)),
            torch.tensor(get_logged_values(stock, key)),
            key,
        )


def assert_same_weights(model, expected):
    weights = dict(expected.named_parameters())
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.detach(), weights[name].detach(), rtol=0, atol=2e-6)


class _EngineCloser:
    def __init__(self, trainer):
        self._trainer = trainer

    def close(self):
        if self._trainer.engine:
            self._trainer.engine.close()
