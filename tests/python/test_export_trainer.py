"""Trainer.save_model() runs the real _save, with a subclass's override."""

import os

import peft
import pytest
import torch
import transformers

import shardline.hf
from support.exports import compute_logits
from support.reference import assert_bitwise_equal
from support.trainers import (
    create_arguments,
    create_sharding_config,
    create_tokenizer,
    create_trainer,
)
from support.transformers_models import create_llama, create_untied_llama

pytestmark = pytest.mark.ranks(2)


class HeadSaver:
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        self.accelerator.wait_for_everyone()
        with self.engine.gathered():
            torch.save(self.model.lm_head.state_dict(), f"{output_dir}/head.bin")


class OverrideAfterMixin(shardline.hf.TrainerMixin, HeadSaver, transformers.Trainer):
    pass


class OverrideBeforeMixin(HeadSaver, shardline.hf.Trainer):
    pass


def train_and_save(rank, model, stage, cls=None, **options):
    args = create_arguments(
        rank, max_steps=1, learning_rate=0.1, save_strategy="steps", save_steps=1
    )
    trainer = create_trainer(rank, model, args, create_sharding_config(rank, stage), cls, **options)
    trainer.train()
    trainer.save_model()
    return trainer, rank.directory / "sharded"


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("cls", [OverrideAfterMixin, OverrideBeforeMixin])
def test_subclass_save_override_writes_its_files(rank, cls, stage):
    model = create_untied_llama()
    _, root = train_and_save(rank, model, stage, cls, processing_class=create_tokenizer())
    for directory in (root, root / "checkpoint-1"):
        assert {"tokenizer.json", "training_args.bin"} <= set(os.listdir(directory))
        assert not list(directory.glob(".*"))
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(directory)
        assert_bitwise_equal(compute_logits(reloaded), compute_logits(model))
        assert_bitwise_equal(
            torch.load(directory / "head.bin")["weight"], reloaded.lm_head.weight.data
        )


def test_prompt_tuning_is_saved_and_an_existing_model_card_is_updated(rank):
    (rank.directory / "sharded").mkdir(exist_ok=True)
    if rank.index == 0:
        (rank.directory / "sharded/README.md").write_text("---\nlicense: mit\n---\nMy notes.")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(create_llama(), config)
    _, directory = train_and_save(rank, model, 3)
    torch.manual_seed(0)
    reloaded = peft.PeftModel.from_pretrained(create_llama(), directory)
    assert_bitwise_equal(compute_logits(reloaded), compute_logits(model))
    card = (directory / "README.md").read_text()
    assert "My notes." in card
    assert "library_name: peft" in card


def test_merged_and_unloaded_model_is_saved_in_full(rank):
    model = peft.get_peft_model(create_llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    trainer, _ = train_and_save(rank, model, 3)
    merged = model.merge_and_unload()
    trainer.save_model(str(rank.directory / "merged"))
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(rank.directory / "merged")
    assert_bitwise_equal(compute_logits(reloaded), compute_logits(merged))
    assert trainer.model is model


def test_compiled_blocks_are_saved_under_original_keys(rank):
    model = create_llama()
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(block, backend="eager")
    trainer = create_trainer(rank, model, create_arguments(rank), create_sharding_config(rank))
    trainer.shard_model(for_training=False)
    trainer.save_model()
    reloaded, report = type(model).from_pretrained(
        rank.directory / "sharded", output_loading_info=True
    )
    assert not any(report.values())
    trainer.engine.close(gather=True)
    assert_bitwise_equal(list(reloaded.parameters()), list(model.parameters()))
