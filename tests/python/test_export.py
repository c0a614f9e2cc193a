"""Exports load with transformers' from_pretrained; also the export and inspect commands."""

import json
import os
import re
import warnings

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from transformers import core_model_loading

import shardline
from support.checkpointing import StatefulBlock
from support.models import Batch, Net, compute_language_loss
from support.processes import run_command, run_python
from support.reference import assert_bitwise_equal, snapshot_state, train
from support.transformers_models import (
    create_deepseek_v3,
    create_gpt2,
    create_gpt_oss,
    create_llama,
    create_mixtral,
    create_t5,
    create_untied_llama,
)

EXPECTED_FILES = {"config.json", "generation_config.json", "model.safetensors"}
EXPECTED_FILES |= {"model.safetensors.index.json"}


def compute_logits(model):
    with torch.no_grad():
        return model.eval()(
            input_ids=Batch().create_tokens(), labels=Batch().create_tokens()
        ).logits


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def load_tensors(directory, name="model.safetensors"):
    return safetensors.torch.load_file(directory / name)


def export_with_engine_and_cli(rank, engine):
    """The engine and the command must write the same files."""
    engine_directory, saved, cli_directory = (
        rank.directory / name for name in ("live", "saved", f"{rank.index}")
    )
    engine.export(engine_directory)
    engine.save(saved)
    run_command("export", saved, cli_directory)
    assert read_files(cli_directory) == read_files(engine_directory)
    engine.close(gather=True)
    return engine_directory


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model_factory", "stage", "expert_parallel_size"),
    [
        (create_gpt2, 3, 1),
        (create_llama, 1, 1),
        (create_t5, 3, 1),
        (create_mixtral, 2, 2),
        (create_deepseek_v3, 3, 2),
        (create_gpt_oss, 0, 2),
    ],
)
def test_from_pretrained_reproduces_logits(rank, model_factory, stage, expert_parallel_size):
    model = model_factory()
    for name, buffer in model.named_buffers():
        if name in model.state_dict():  # DeepSeek's router has one.
            buffer.normal_()
    engine = rank.create_engine(
        model, stage, "nvme", experts={"parallel_size": expert_parallel_size}
    )
    train(model, engine, rank, loss_fn=compute_language_loss)
    directory = export_with_engine_and_cli(rank, engine)
    assert set(os.listdir(directory)) == EXPECTED_FILES

    reloaded, report = type(model).from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    assert_bitwise_equal(reloaded.state_dict(), model.state_dict())
    torch.testing.assert_close(compute_logits(reloaded), compute_logits(model))
    if rank.index == 0:  # Tied weights are stored once, and experts use their Hub keys.
        reloaded.save_pretrained(rank.directory / "reference")
        assert_bitwise_equal(load_tensors(directory), load_tensors(rank.directory / "reference"))
        assert model_factory is not create_mixtral or any(
            ".experts.3.w1." in key for key in load_tensors(directory)
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_lora_export_contains_only_adapter(rank, stage):
    base = create_llama()
    original = {key: value.clone() for key, value in base.state_dict().items()}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["model.norm"])
    model = peft.get_peft_model(base, config)
    engine = rank.create_engine(model, stage)
    train(model, engine, rank, loss_fn=compute_language_loss)
    directory = export_with_engine_and_cli(rank, engine)
    assert set(os.listdir(directory)) == {"adapter_config.json", "adapter_model.safetensors"}
    assert len(load_tensors(directory, "adapter_model.safetensors")) == 5

    plain_model = create_llama()
    plain_model.load_state_dict(original)
    assert_bitwise_equal(
        compute_logits(peft.PeftModel.from_pretrained(plain_model, directory)),
        compute_logits(model),
    )
    with pytest.raises(
        shardline.CheckpointError, match="apply that adapter to the exported weights"
    ):
        rank.create_engine(create_llama()).export(directory)
    dist.barrier()
    assert len(os.listdir(directory)) == 2


@pytest.mark.ranks(2)
def test_export_dtype_is_rounded_from_masters(rank):
    engine = rank.create_engine(model := create_llama(), 3, precision="bf16")
    train(model, engine, rank, loss_fn=compute_language_loss)
    masters = {
        name: state["master"] for name, state in snapshot_state(model, engine)["state"].items()
    }
    for dtype in (None, torch.float32, torch.float16):
        engine.export(rank.directory / "out", dtype)
        reloaded = type(model).from_pretrained(rank.directory / "out", dtype="auto")
        expected = {name: value.to(dtype or torch.bfloat16) for name, value in masters.items()}
        assert_bitwise_equal(dict(reloaded.named_parameters()), expected)
    engine.save(rank.directory / "saved")
    rank_directory = rank.directory / str(rank.index)
    run_command("export", rank.directory / "saved", rank_directory, "--dtype", "fp16")
    assert read_files(rank_directory) == read_files(rank.directory / "out")
    with pytest.raises(shardline.UsageError, match="dtype is"):
        engine.export(rank_directory, torch.int8)


@pytest.mark.ranks(2)
def test_plain_module_is_exported_with_rank_0_buffers(rank):
    model = Net(StatefulBlock)
    model.register_buffer("counts", torch.arange(3))
    model.register_buffer("flags", torch.tensor([True, False, True]))
    model.codes = torch.nn.Parameter(torch.arange(5, dtype=torch.int8), requires_grad=False)
    engine = rank.create_engine(model, 3, precision="bf16")
    train(model, engine, rank)
    directory = export_with_engine_and_cli(rank, engine)
    if rank.index == 0:
        assert_bitwise_equal(load_tensors(directory), dict(model.state_dict()))


@pytest.mark.ranks(2)
def test_export_replaces_only_previous_weights(rank):
    directory = rank.directory / "out"
    if rank.index == 0:
        create_llama().save_pretrained(directory, max_shard_size="5KB")
        (directory / ".shardline-export").mkdir()
        for name in ("tokenizer.json", ".shardline-export/notes.txt"):
            (directory / name).write_text("mine")
    dist.barrier()
    engine = rank.create_engine(model := create_llama())
    for _ in range(2):
        train(model, engine, rank, loss_fn=compute_language_loss)
        engine.export(directory)
        assert_bitwise_equal(
            compute_logits(type(model).from_pretrained(directory)), compute_logits(model)
        )
    assert set(os.listdir(directory)) == EXPECTED_FILES | {"tokenizer.json", ".shardline-export"}
    assert os.listdir(directory / ".shardline-export") == ["notes.txt"]


def test_inspect_lists_checkpoint_and_both_commands_name_corrupt_file(rank):
    engine = rank.create_engine(model := Net(), precision="bf16")
    train(model, engine, rank)
    engine.save(saved := rank.directory / "saved")
    rows = [line.split() for line in run_command("inspect", saved).splitlines()]
    assert ["head.weight", "BF16", "2", "[37,", "13]"] in rows
    assert ["parameters", f"{sum(p.numel() for p in model.parameters()):,}"] in rows
    assert rows[-1][-3:] == ["all", "checksums", "match"]

    entry = json.loads((saved / "manifest.json").read_text())["files"][0]
    assert "parameter/head.bias/master/0" in load_tensors(saved, entry["name"])
    with (saved / entry["name"]).open("r+b") as file:
        file.seek(entry["header_size"])
        file.write(b"damage")
    with pytest.raises(SystemExit, match=f"{entry['name']}' is corrupt"):
        run_command("export", saved, rank.directory / "out")
    assert not os.listdir(rank.directory / "out")
    result = run_python("-m", "shardline", "inspect", saved)
    assert result.returncode == 1
    assert f"{entry['name']}' is corrupt" in result.stderr


def test_export_reflects_state_dict_changes_since_the_previous_export(rank):
    model = Net()
    model.register_buffer("resized", torch.zeros(2))
    model.register_buffer("removed", torch.zeros(1))
    engine = rank.create_engine(model)
    engine.export(rank.directory / "before")

    model.resized = torch.arange(6.0).view(2, 3)
    model.register_buffer("added", torch.tensor([1, 2], dtype=torch.int16))
    del model.removed
    engine.export(rank.directory / "after")

    before, after = (load_tensors(rank.directory / name) for name in ("before", "after"))
    assert after.keys() == before.keys() - {"removed"} | {"added"}
    assert_bitwise_equal([after["resized"], after["added"]], [model.resized, model.added])


@pytest.mark.ranks(2)
def test_transposing_conversion_streams_in_memory_format(rank):
    model = create_llama()
    converter = core_model_loading.WeightConverter(
        "transposed_up", "up_proj.weight", operations=[core_model_loading.Transpose(0, 1)]
    )
    model._weight_conversions = [converter]
    model.save_pretrained(rank.directory / "published")
    dist.barrier()
    assert any("transposed_up" in key for key in load_tensors(rank.directory / "published"))

    engine = rank.create_engine(model, 3, precision="bf16")
    train(model, engine, rank, loss_fn=compute_language_loss)
    masters = {
        name: state["master"] for name, state in snapshot_state(model, engine)["state"].items()
    }
    engine.export(rank.directory / "out", torch.float32)
    assert_bitwise_equal(load_tensors(rank.directory / "out"), masters)


@pytest.mark.parametrize(
    ("modification", "message"),
    [
        ("tie", "'lm_head.weight' is tied"),
        ("truncate", "'model.layers.1.* is missing"),
        (None, None),
    ],
)
def test_warns_if_model_does_not_match_its_config(rank, modification, message):
    model = create_untied_llama()
    if modification == "tie":
        model.lm_head.weight = model.model.embed_tokens.weight
    elif modification == "truncate":
        model.model.layers = model.model.layers[:1]
    engine = rank.create_engine(model, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.export(rank.directory / "export")
    messages = [str(each.message) for each in caught if "reopen" in str(each.message)]
    assert [bool(re.search(message, text)) for text in messages] == [True] * bool(modification)
    assert (rank.directory / "export/model.safetensors").exists()
