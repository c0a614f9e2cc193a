"""Unmodified transformers and PEFT models train as they do in plain PyTorch."""

import peft
import pytest
import torch

from support.models import Batch, compute_language_loss
from support.ranks import STAGES
from support.reference import ParityHarness, assert_bitwise_equal
from support.transformers_models import MODEL_FACTORIES, create_gpt2, create_llama, create_mixtral

pytestmark = pytest.mark.ranks(2)

BUCKETS = {"bucket_size": "4KiB"}


def create_harness(rank, model, *args, loss_fn=compute_language_loss, **sections):
    return ParityHarness(rank, model, *args, loss_fn=loss_fn, reducer=BUCKETS, **sections)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_training_matches_reference(rank, name, stage):
    create_harness(rank, MODEL_FACTORIES[name](), stage, "nvme").train()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_activation_checkpointing(rank, name, stage, reentrant):
    model = MODEL_FACTORIES[name]()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    create_harness(rank, model, stage).train(plain_backward=True)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_fp32_lora_on_a_frozen_bf16_base(rank, stage, reentrant):
    base = create_llama().bfloat16()
    if reentrant is not None:
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora)
    create_harness(rank, model, stage, "cpu").train()
    assert {p.dtype for p in model.parameters()} == {torch.float32, torch.bfloat16}


@pytest.mark.parametrize("stage", [2, 3])
def test_backward_from_auxiliary_loss_only(rank, stage):
    create_harness(
        rank, create_mixtral(), stage, loss_fn=lambda m, batch: m(batch.create_tokens()).aux_loss
    ).train()


@pytest.mark.parametrize("stage", [0, 3])
def test_tied_head_stays_tied_in_bf16(rank, stage):
    harness = create_harness(rank, create_llama(), stage, precision="bf16")
    harness.train()
    assert harness.model.lm_head.weight is harness.model.model.embed_tokens.weight
    assert harness.model.model.rotary_emb.inv_freq.dtype is torch.float32
    names = "lm_head.weight", "model.embed_tokens.weight"
    assert_bitwise_equal(*map(harness.engine.full_state, names))


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_evaluation_and_generation_between_steps(rank, name, mode):
    harness = create_harness(rank, MODEL_FACTORIES[name](), 3)
    batch = Batch(rank.index, 99)

    def evaluate(model):
        with getattr(torch, mode)():
            tokens = model.generate(batch.create_tokens(), min_new_tokens=3, max_new_tokens=3)
            return tokens, compute_language_loss(model, batch)

    for _ in range(2):
        assert_bitwise_equal(evaluate(harness.model), evaluate(harness.reference.model))
        harness.train(1)


@pytest.mark.parametrize("stage", [2, 3])
def test_save_pretrained_writes_the_trained_weights(rank, stage):
    harness = create_harness(rank, create_gpt2(), stage)
    harness.train(1)
    with harness.engine.gathered():
        harness.model.save_pretrained(rank.directory / "model")
    torch.distributed.barrier()
    loaded = type(harness.model).from_pretrained(rank.directory / "model")
    assert_bitwise_equal(loaded.state_dict(), harness.reference.model.state_dict())
