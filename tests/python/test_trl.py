"""Compares TRL's trainers at stage 3 with offload against the same trainers without Shardline."""

import runpy
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import trl

import shardline.hf
from shardline.hf.sharding import find_engine
from support import transformers_models as models
from support.trainers import (
    ADAM,
    assert_same_logs,
    create_arguments,
    create_sequences,
    create_sharding_config,
    create_tokenizer,
    get_logged_values,
    save_pretrained_model,
)


class SFTTrainer(shardline.hf.TrainerMixin, trl.SFTTrainer):
    pass


class DPOTrainer(shardline.hf.TrainerMixin, trl.DPOTrainer):
    pass


TRAINER_CLASSES = {
    "sft": (trl.SFTTrainer, SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, DPOTrainer, trl.DPOConfig),
}


def create_text_dataset(kind):
    rows = [[f" {token}" for token in row["input_ids"].tolist()] for row in create_sequences(8)]
    columns = {"text": ["".join(row) for row in rows]}
    if kind == "dpo":
        parts = {"prompt": slice(2), "chosen": slice(2, 4), "rejected": slice(4, 6)}
        columns = {name: ["".join(row[part]) for row in rows] for name, part in parts.items()}
    return datasets.Dataset.from_dict(columns)


def run_trainer(rank, kind, *, sharded, lora=False, **overrides):
    stock_class, sharded_class, config_class = TRAINER_CLASSES[kind]
    torch.manual_seed(0)
    directory = save_pretrained_model(rank, models.create_llama())
    data = create_text_dataset(kind)
    options = {"train_dataset": data, "eval_dataset": data, "processing_class": create_tokenizer()}
    if lora:
        options["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear")
    if sharded:
        options["shardline"] = create_sharding_config(rank, 3, "nvme")
        options["shardline"]["offload"]["parameters"] = "nvme"
    args = create_arguments(
        rank, cls=config_class, **ADAM, gradient_accumulation_steps=2, **overrides
    )
    trainer = (sharded_class if sharded else stock_class)(directory, args=args, **options)
    trainer.train()
    trainer.evaluate()
    if sharded:
        rank.register_for_cleanup(trainer.engine)
    return trainer


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", TRAINER_CLASSES)
def test_matches_trl_in_fp32(rank, kind, lora):
    stock, sharded = (
        run_trainer(rank, kind, sharded=s, lora=lora, bf16=False) for s in (False, True)
    )
    assert_same_logs(sharded, stock, ("loss", "grad_norm", "eval_loss"))
    if kind == "dpo" and not lora:
        reference = find_engine(sharded.ref_model)
        rank.register_for_cleanup(reference)
        assert reference.stats()["disk_read_bytes"] > 0


@pytest.mark.parametrize(
    "overrides",
    [{"sync_ref_model": True, "ref_model_sync_steps": 1}, {"precompute_ref_log_probs": True}],
    ids=["synced", "precomputed"],
)
def test_dpo_with_synced_or_precomputed_reference(rank, overrides):
    stock, sharded = (
        run_trainer(rank, "dpo", sharded=s, bf16=False, **overrides) for s in (False, True)
    )
    assert_same_logs(sharded, stock, ("loss", "grad_norm", "eval_loss"))


@pytest.mark.parametrize("kind", TRAINER_CLASSES)
def test_matches_trl_with_default_bf16(rank, kind):
    stock, sharded = (run_trainer(rank, kind, sharded=s) for s in (False, True))
    assert sharded.model.dtype == torch.bfloat16
    assert get_logged_values(sharded) == pytest.approx(get_logged_values(stock), rel=0.01)


@pytest.mark.parametrize(
    ("name", "expected_file"),
    [
        ("trainer_lora", "adapter_config.json"),
        ("trl_sft", "config.json"),
        ("trl_dpo", "config.json"),
    ],
)
def test_examples_run(rank, name, expected_file):
    directory = save_pretrained_model(rank, models.create_llama())
    create_tokenizer().save_pretrained(directory)
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    argv = [name, "--model", directory, "--steps", "2", "--output", "out"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(rank.directory)
        patch.setattr(sys, "argv", argv)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        runpy.run_path(str(script))["main"]()
    assert (rank.directory / "out" / expected_file).exists()
    assert (rank.directory / "out" / "checkpoint-2" / "shardline" / "manifest.json").exists()
