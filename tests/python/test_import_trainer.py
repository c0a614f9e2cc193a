"""Imports checkpoints of the Hugging Face Trainer, and resumes them with shardline.hf.Trainer."""

import json
from unittest import mock

import peft
import pytest
import torch
import transformers

import shardline
from shardline._importer.saved_weights import WeightLocator, open_weight_files
from support import foreign
from support.checkpoint_import import (
    FOREIGN_DATA,
    assert_import_fails,
    import_on_first_rank,
    read_saved_tensors,
)
from support.processes import run_command
from support.ranks import ON_CPU
from support.trainers import (
    create_sharding_config,
    create_trainer,
    get_logged_values,
    patch_launcher_environment,
)

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,  # Equal shapes cannot hide a wrong assignment of the moments.
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": foreign.VOCABULARY_SIZE,
}
TOKENS = torch.arange(5)[None]


def create_model(kind, directory, seed):
    torch.manual_seed(seed)
    if kind == "mixtral":  # Its fused experts are saved as one key for each matrix.
        options = {"num_key_value_heads": 2, "num_local_experts": 3}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **options))
    if kind == "neox":  # Its head is saved under another name.
        return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES))
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, tie_word_embeddings=kind == "tied")
    )
    if kind == "frozen-embedding":
        model.model.embed_tokens.requires_grad_(False)
    if kind == "frozen-layer":
        model.model.layers[0].requires_grad_(False)
    if kind.startswith("lora"):
        if not (directory / "base").exists():
            model.save_pretrained(directory / "base")
        base = transformers.LlamaForCausalLM.from_pretrained(directory / "base")
        if "resized" in kind:
            base.resize_token_embeddings(foreign.VOCABULARY_SIZE + 3, mean_resizing=False)
        modules = {"lora": ["lm_head"], "lora-resized-trained": ["embed_tokens", "lm_head"]}
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, modules_to_save=modules.get(kind))
        return peft.get_peft_model(base, config)
    return model


def create_import_trainer(rank, model, name, config=None, optimizers=(None, None), **overrides):
    with patch_launcher_environment(rank):
        options = foreign.create_trainer_options(str(rank.directory / name), **overrides)
    return create_trainer(rank, model, config=config, optimizers=optimizers, **options)


def train_stock(rank, kind, **overrides):
    model = create_model(kind, rank.directory, seed=0)
    trainer = create_import_trainer(rank, model, "stock", **overrides)
    trainer.train()
    return trainer, rank.directory / "stock/checkpoint-4"


def assert_export_equals(checkpoint, model, directory):
    run_command("export", checkpoint, directory)
    loader = peft.AutoPeftModelForCausalLM if isinstance(model, peft.PeftModel) else type(model)
    logits = loader.from_pretrained(directory)(TOKENS).logits
    torch.testing.assert_close(logits, model(TOKENS).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "kind", ["tied", "mixtral", "neox", "frozen-embedding", "frozen-layer", "lora"]
)
def test_resumed_run_equals_the_stock_run(rank, kind):
    stock, source = train_stock(rank, kind)
    options = ["--frozen", "model.layers.0.*"] if kind == "frozen-layer" else []
    directory = import_on_first_rank(rank, source, *options)

    model = create_model(kind, rank.directory, seed=1)
    trainer = create_import_trainer(rank, model, "resumed", create_sharding_config(rank))
    trainer.train(resume_from_checkpoint=str(directory))
    assert len(get_logged_values(trainer)) == foreign.SAVED_STEP + foreign.RESUMED_STEPS
    for key in ("loss", "grad_norm", "learning_rate"):
        assert get_logged_values(trainer, key) == pytest.approx(
            get_logged_values(stock, key), rel=1e-5
        ), key

    final_source = rank.directory / "stock/checkpoint-8"
    run_command("import", final_source, rank.directory / "final", *options)
    assert_export_equals(rank.directory / "final", stock.model, rank.directory / "export")
    assert "8, of which 8" in run_command("inspect", rank.directory / "resumed/checkpoint-8")


@pytest.mark.parametrize("kind", ["lora-resized", "lora-resized-trained"])
def test_adapter_with_resized_embeddings_resumes(rank, kind):
    stock, source = train_stock(rank, kind)
    directory = import_on_first_rank(rank, source)
    trainer = create_import_trainer(
        rank, create_model(kind, rank.directory, seed=1), "resumed", create_sharding_config(rank)
    )
    trainer.train(resume_from_checkpoint=str(directory))
    assert get_logged_values(trainer) == pytest.approx(get_logged_values(stock), rel=1e-5)


def test_load_rejects_wrong_frozen_pattern(rank):
    _, source = train_stock(rank, "frozen-layer", max_steps=4)
    directory = import_on_first_rank(rank, source, "--frozen", "model.layers.1.*")
    model = create_model("frozen-layer", rank.directory, seed=1)
    with pytest.raises(shardline.CheckpointError, match=r"layers\.1.* as --frozen"):
        create_import_trainer(rank, model, "resumed", create_sharding_config(rank)).train(
            str(directory)
        )


@pytest.mark.ranks(3)
def test_resumed_run_equals_the_trainer_with_deepspeed(rank):
    source = FOREIGN_DATA / "trainer-zero2/checkpoint-4"
    directory = import_on_first_rank(rank, source)
    config = {**foreign.create_trainer_config(), "shardline": ON_CPU}
    trainer = create_import_trainer(rank, foreign.create_llama(seed=1), "resumed", config)
    with pytest.raises(shardline.CheckpointError, match=r"DeepSpeed checkpoint.*shardline import"):
        trainer.train(resume_from_checkpoint=str(source))
    trainer.train(resume_from_checkpoint=str(directory))
    expected = json.loads((FOREIGN_DATA / "expected.json").read_text())["trainer-zero2"]
    assert get_logged_values(trainer)[foreign.SAVED_STEP :] == pytest.approx(
        expected["loss"], rel=1e-5
    )

    if rank.index == 0:
        model = transformers.LlamaForCausalLM.from_pretrained(source)
        assert_export_equals(directory, model, rank.directory / "export")


def test_sharded_bf16_weights_and_loss_scale_are_imported(rank):
    stock, _ = train_stock(rank, "tied", max_steps=4)
    source = rank.directory / "stock/checkpoint-4"
    (source / "model.safetensors").unlink()
    stock.model.bfloat16().save_pretrained(source, max_shard_size=500)
    torch.save({"scale": 512.0, "_growth_tracker": 3}, source / "scaler.pt")
    directory = import_on_first_rank(rank, source) / "shardline"

    tensors = read_saved_tensors(directory)
    for name, parameter in stock.model.named_parameters():
        expected = {"master": parameter.float(), **stock.optimizer.state[parameter]}
        for key in ("master", "exp_avg", "exp_avg_sq"):
            assert torch.equal(tensors[f"parameter/{name}/{key}/0"], expected[key].flatten())
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest["loss_scale"] == {"scale": 512.0, "clean_steps": 3, "overflows": 0}
    assert {entry["dtype"] for entry in manifest["parameters"]} == {"BF16"}

    next(source.glob("model-00002-*")).unlink()
    assert_import_fails(source, rank.directory, "No such file.*model-00002")


def test_weights_that_are_saved_fused_are_split(tmp_path):
    config = transformers.Dinov2Config(**SIZES, image_size=4, patch_size=2, use_swiglu_ffn=True)
    model = transformers.Dinov2Model(config)
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        locator = WeightLocator(type(model)(config), open_weight_files(tmp_path), is_adapter=False)
    for name, expected in model.state_dict().items():
        values = torch.cat(list(locator.locate(name).values.iter_chunks()))
        assert torch.equal(values, expected.flatten()), name


@pytest.mark.needs("torch>=2.6")
def test_custom_order_requires_saved_names(rank):
    model = create_model("tied", rank.directory, seed=0)
    optimizer = torch.optim.AdamW(list(model.named_parameters())[::-1])
    options = foreign.create_trainer_options(str(rank.directory / "stock"), max_steps=4)
    transformers.Trainer(model, optimizers=(optimizer, None), **options).train()
    source = rank.directory / "stock/checkpoint-4"

    tensors = read_saved_tensors(import_on_first_rank(rank, source) / "shardline")
    for name, parameter in model.named_parameters():
        expected = optimizer.state[parameter]["exp_avg"].flatten()
        assert torch.equal(tensors[f"parameter/{name}/exp_avg/0"], expected)

    state = optimizer.state_dict()
    del state["param_groups"][0]["param_names"]
    torch.save(state, source / "optimizer.pt")
    assert_import_fails(source, rank.directory, "do not match the shapes and the order")


def test_rejects_ambiguous_or_inconsistent_source(rank):
    stock, source = train_stock(rank, "frozen-layer", max_steps=4)
    frozen = "--frozen", "model.layers.0.*"
    assert_import_fails(source, rank.directory, r"ambiguous.*layers\.0.*layers\.1.*--frozen")
    assert_import_fails(source, rank.directory, "matches no parameter", "--frozen", "encoder.*")
    with pytest.raises(SystemExit, match=r"stock Hugging Face Trainer.*shardline import"):
        run_command("inspect", source)

    for layer_count, message in ((1, "unknown key"), (3, "no tensor of shape")):
        with mock.patch.dict(SIZES, num_hidden_layers=layer_count):
            transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]).save_pretrained(
                rank.directory / "other"
            )
        assert_import_fails(source, rank.directory, message, "--model", rank.directory / "other")
    (source / "config.json").unlink()
    assert_import_fails(source, rank.directory, "needs the model's structure", *frozen)

    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_import_fails(source, rank.directory, r"model\.safetensors' is truncated")

    parameter = next(p for p in stock.model.parameters() if p.requires_grad)
    parameter.grad = torch.ones_like(parameter)
    for optimizer in (
        torch.optim.SGD([parameter], lr=0.1),
        torch.optim.RAdam([parameter]),
        torch.optim.AdamW([parameter], amsgrad=True),
    ):
        optimizer.step()
        torch.save(optimizer.state_dict(), source / "optimizer.pt")
        assert_import_fails(source, rank.directory, "is not of Adam or AdamW")


@pytest.mark.parametrize("message", ["StepLR has", "2 parameter groups, and this run has 1"])
def test_resume_rejects_another_scheduler(rank, message):
    _, source = train_stock(rank, "tied", max_steps=4)
    directory = import_on_first_rank(rank, source)
    model = create_model("tied", rank.directory, seed=1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if "StepLR" in message else None
    trainer = create_import_trainer(
        rank, model, "resumed", create_sharding_config(rank), (optimizer, scheduler)
    )
    with pytest.raises(shardline.CheckpointError, match=f"imported scheduler.*{message}"):
        trainer.train(resume_from_checkpoint=str(directory))
