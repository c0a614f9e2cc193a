"""Reloaded exports of PEFT models reproduce the outputs of the live model."""

import copy
import socket
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import shardline
from support.exports import compute_logits, export_with_engine_and_cli
from support.models import Batch, compute_language_loss
from support.reference import assert_bitwise_equal, train
from support.transformers_models import create_untied_llama

pytestmark = pytest.mark.ranks(2)
BOTH_STAGES = pytest.mark.parametrize("stage", [1, 3])

# The options that a method requires for a model of width 16.
METHOD_OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 4},
    "CPT": {"cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
    "FOURIERFT": {"n_frequency": 8},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"r": 0, "oft_block_size": 4},
    "P_TUNING": {"encoder_hidden_size": 8},
    "PREFIX_TUNING": {"prefix_projection": True, "encoder_hidden_size": 8},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 4, 5, 6, 7]},
    "VBLORA": {"vector_length": 4, "num_vectors": 4},
    "WAVEFT": {"n_frequency": 8},
}
# X-LoRA combines adapters that were saved before, so a config alone does not build it.
METHODS = sorted({method.value for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - {"XLORA"})


def create_base():
    torch.manual_seed(0)
    return create_untied_llama()


def create_lora_config(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)


def create_method_config(method):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    common = {"r": 2, "target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 2}
    options = {key: value for key, value in common.items() if key in cls.__dataclass_fields__}
    return cls(task_type="CAUSAL_LM", **{**options, **METHOD_OPTIONS.get(method, {})})


def load_adapter(directory):
    return peft.PeftModel.from_pretrained(create_base(), directory)


@BOTH_STAGES
@pytest.mark.parametrize("method", METHODS)
def test_every_peft_method_reloads_with_same_outputs(rank, method, stage):
    inputs = {"input_ids": Batch().create_tokens()}
    if method in ("MULTITASK_PROMPT_TUNING", "POLY"):
        inputs["task_ids"] = torch.zeros(2, dtype=torch.long)
    model = peft.get_peft_model(create_base(), create_method_config(method))
    engine = rank.create_engine(model, stage, optimizer={"lr": 0.1, "eps": 1e-8})
    initial_logits = compute_logits(model, **inputs)
    train(model.train(), engine, rank, 1, loss_fn=lambda *_: model(**inputs).logits.square().sum())
    directory = export_with_engine_and_cli(rank, engine)
    live_logits = compute_logits(model, **inputs)
    assert not torch.equal(live_logits, initial_logits)
    if rank.index == 0:
        torch.testing.assert_close(compute_logits(load_adapter(directory), **inputs), live_logits)


@BOTH_STAGES
def test_all_adapters_are_exported_with_the_active_one_at_the_root(rank, stage):
    model = peft.get_peft_model(create_base(), create_lora_config())
    model.add_adapter("second", create_lora_config(lora_alpha=3))
    engine = rank.create_engine(model, stage)
    train(model, engine, rank, loss_fn=compute_language_loss)
    default_logits = compute_logits(model)
    engine.export(rank.directory / "live")
    model.set_adapter("second")
    directory = export_with_engine_and_cli(rank, engine)
    second_logits = compute_logits(model)
    assert not torch.equal(default_logits, second_logits)
    for name, expected in {"": second_logits, "second": second_logits}.items():
        assert_bitwise_equal(compute_logits(load_adapter(directory / name)), expected)
    assert_bitwise_equal(compute_logits(load_adapter(directory / "default")), default_logits)


@BOTH_STAGES
def test_adapter_from_add_adapter_is_exported_as_adapter(rank, stage):
    create_base().save_pretrained(rank.directory / "base")
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(rank.directory / "base")
    model.add_adapter(create_lora_config())
    engine = rank.create_engine(model, stage)
    train(model, engine, rank, loss_fn=compute_language_loss)
    directory = export_with_engine_and_cli(rank, engine)
    assert not list(directory.glob("model*"))
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(directory)
    assert_bitwise_equal(compute_logits(reloaded), compute_logits(model))


@BOTH_STAGES
def test_merged_models_reload_with_same_outputs(rank, stage):
    model = peft.get_peft_model(create_base(), create_lora_config(modules_to_save=["lm_head"]))
    model.add_adapter("second", create_lora_config())
    engine = rank.create_engine(model, stage)
    train(model, engine, rank, loss_fn=compute_language_loss)

    model.merge_adapter(["second"])
    with pytest.raises(shardline.Error, match=r"'second' is merged into .* but is not active"):
        engine.export(rank.directory / "adapter")
    model.unmerge_adapter()
    model.merge_adapter()
    engine.export(rank.directory / "adapter")
    reloaded = load_adapter(rank.directory / "adapter")
    torch.testing.assert_close(compute_logits(reloaded), compute_logits(model))
    model.unmerge_adapter()

    merged = model.merge_and_unload()
    engine.export(rank.directory / "merged")
    reloaded, report = type(merged).from_pretrained(
        rank.directory / "merged", output_loading_info=True
    )
    assert not any(report.values())
    assert_bitwise_equal(compute_logits(reloaded), compute_logits(merged))


def test_lora_export_neither_gathers_nor_writes_base_model(rank):
    base = create_base()
    base.resize_token_embeddings(1 << 16, mean_resizing=False)  # 8 MiB.
    engine = rank.create_engine(peft.get_peft_model(base, create_lora_config()), 3)
    gathered_count, totals = engine.stats()["gathered_units"], []
    with mock.patch("shardline._checkpoint.exporter.show_progress") as show_progress:
        show_progress.return_value.__enter__.return_value = lambda _, total: totals.append(total)
        engine.export(rank.directory / "out")
    assert engine.stats()["gathered_units"] == gathered_count
    assert max(totals) < 1 << 20


def test_rejects_trained_parameters_outside_adapter(rank):
    model = peft.get_peft_model(create_base(), create_lora_config())
    model.base_model.model.model.norm.requires_grad_(True)
    with pytest.raises(shardline.Error, match=r"0 of the 16 .*norm\.weight.*modules_to_save"):
        rank.create_engine(model, 3).export(rank.directory / "out")

    injected = peft.get_peft_model(create_base(), create_lora_config()).get_base_model()
    with pytest.raises(shardline.Error, match="q_proj' has an adapter that LlamaForCausalLM"):
        rank.create_engine(injected, 3).export(rank.directory / "out")


def test_computed_tensors_follow_dtype(rank):
    model = peft.get_peft_model(create_base(), create_method_config("P_TUNING"))
    directory = export_with_engine_and_cli(rank, rank.create_engine(model, 3), "bf16")
    expected = model.get_prompt_embedding_to_save("default").bfloat16()
    assert_bitwise_equal(peft.load_peft_weights(directory, "cpu"), {"prompt_embeddings": expected})


def test_detects_resized_vocabulary_from_hub_cache_offline(rank):
    base = create_base()
    repository = rank.directory / f"cache{rank.index}" / "models--tests--base"
    copy.deepcopy(base.config).save_pretrained(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    base.name_or_path = "tests/base"
    base.resize_token_embeddings(40, mean_resizing=False)
    engine = rank.create_engine(peft.get_peft_model(base, create_lora_config()), 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_HUB_OFFLINE")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
        patch.setattr(socket, "getaddrinfo", resolve := mock.Mock(side_effect=AssertionError))
        patch.setattr(socket.socket, "connect", resolve)
        directory = export_with_engine_and_cli(rank, engine)
    resolve.assert_not_called()
    assert any("embed_tokens" in key for key in peft.load_peft_weights(directory, "cpu"))
