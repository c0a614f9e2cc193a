"""Imports the checkpoints of the real DeepSpeed in tests/data/foreign, and resumes from them."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import shardline
from support import foreign
from support.checkpoint_import import FOREIGN_DATA, import_on_first_rank, read_saved_tensors
from support.markers import requires_cpu_fp16
from support.processes import run_command
from support.ranks import ON_CPU

EXPECTED = json.loads((FOREIGN_DATA / "expected.json").read_text())
# The ranks split each batch differently, which changes the rounding of 16-bit gradients.
LOSS_TOLERANCES = {"bf16": 2e-2, "fp16": 3e-3}


def create_model(case):
    """Differs from the saved model in every tensor that the checkpoint has."""
    model = foreign.TiedModel(seed=1)
    if case.endswith("no-frozen"):
        model.frozen = foreign.TiedModel(seed=0).frozen
    return model


def initialize_engine(rank, case):
    model = create_model(case)
    config = {**foreign.create_config(case), "shardline": ON_CPU}
    groups = foreign.create_groups(model)
    engine, *_ = shardline.initialize(model=model, model_parameters=groups, config=config)
    rank.register_for_cleanup(engine.core)
    return engine


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[requires_cpu_fp16] if "fp16" in c else []) for c in foreign.CASES],
)
def test_resumed_run_matches_deepspeed_losses(rank, case):
    directory = import_on_first_rank(rank, FOREIGN_DATA / case)
    engine, expected = initialize_engine(rank, case), EXPECTED[case]

    _, client_state = engine.load_checkpoint(directory)
    assert client_state == foreign.CLIENT_STATE
    assert engine.global_steps == foreign.SAVED_STEP
    assert engine.skipped_steps == expected["skipped_steps"]
    assert engine.micro_steps == foreign.SAVED_STEP * foreign.ACCUMULATION_STEPS
    assert engine.global_samples == engine.micro_steps * foreign.GLOBAL_BATCH_SIZE

    log = foreign.train_steps(engine, foreign.RESUMED_STEPS)
    assert log["loss_scale"] == expected["loss_scale"]
    assert log["lr"] == pytest.approx(expected["lr"], rel=1e-12)
    assert log["loss"] == pytest.approx(expected["loss"], rel=LOSS_TOLERANCES.get(case[-4:], 2e-6))


@pytest.mark.parametrize("case", [c for c in EXPECTED if "checksums" in EXPECTED[c]])
def test_masters_and_moments_match_deepspeed_bitwise(tmp_path, case):
    run_command("import", FOREIGN_DATA / case / "global_step4", tmp_path)
    tensors = read_saved_tensors(tmp_path)
    assert len(EXPECTED[case]["checksums"]) == 5
    for name, expected in EXPECTED[case]["checksums"].items():
        state = {key: tensors[f"parameter/{name}/{key}/0"] for key in expected}
        assert {key: foreign.compute_checksum(value) for key, value in state.items()} == expected
    assert "all checksums match" in run_command("inspect", tmp_path)
    assert "deepspeed" not in sys.modules


def test_loss_scale_keeps_its_interval_and_hysteresis(tmp_path):
    assert "loss scale      128" in run_command("import", FOREIGN_DATA / "zero2-fp16", tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["loss_scale"] == {"scale": 128, "clean_steps": 2, "overflows": 1}
    assert (manifest["steps"], manifest["updates"]) == (4, 2)


def test_engine_load_continues_the_schedule_of_its_config(rank):
    directory = import_on_first_rank(rank, FOREIGN_DATA / "zero3-fp32")
    model = create_model("zero3-fp32")
    config = {**foreign.create_config("zero3-fp32"), "shardline": ON_CPU}
    engine = shardline.Engine(model, config, param_groups=foreign.create_groups(model))
    rank.register_for_cleanup(engine)

    assert engine.load(directory)["client_state"] == foreign.CLIENT_STATE
    loss = model(foreign.create_batch(foreign.SAVED_STEP * foreign.ACCUMULATION_STEPS))
    engine.backward(loss)
    assert loss.item() == pytest.approx(EXPECTED["zero3-fp32"]["loss"][0], rel=2e-6)
    assert engine.step().lr == pytest.approx(EXPECTED["zero3-fp32"]["lr"][0])


def test_exported_import_matches_deepspeed_loss(tmp_path):
    run_command("import", FOREIGN_DATA / "zero3-fp32", tmp_path / "imported")
    run_command("export", tmp_path / "imported", tmp_path / "model")
    model = create_model("zero3-fp32")
    result = model.load_state_dict(load_file(tmp_path / "model/model.safetensors"), strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["head.weight"], [])
    loss = model(foreign.create_batch(foreign.SAVED_STEP * foreign.ACCUMULATION_STEPS))
    assert loss.item() == pytest.approx(EXPECTED["zero3-fp32"]["loss"][0], rel=2e-6)


def test_inspect_and_export_follow_the_latest_tag(rank):
    directory = import_on_first_rank(rank, FOREIGN_DATA / "zero2-fp32")
    engine = initialize_engine(rank, "zero2-fp32")
    engine.load_checkpoint(directory)
    foreign.train_steps(engine, 1)
    engine.save_checkpoint(directory)

    assert "5, of which 5 were applied" in run_command("inspect", directory)
    run_command("export", directory, rank.directory / "model")
    exported = load_file(rank.directory / "model/model.safetensors")
    assert torch.equal(exported["up.weight"], engine.module.up.weight)
    (directory / "latest").write_text("deleted\n")
    with pytest.raises(SystemExit, match=r"names the tag .deleted., which is not a directory"):
        run_command("inspect", directory)


@pytest.mark.parametrize("path", ["zero2-fp32", "zero3-fp32/global_step4"])
def test_readers_name_the_format_and_the_remedy(rank, path):
    source, message = FOREIGN_DATA / path, "is a DeepSpeed checkpoint.*shardline import"
    with pytest.raises(SystemExit, match=message):
        run_command("inspect", source)
    with pytest.raises(SystemExit, match=message):
        run_command("export", source, rank.directory / "model")
    engine = initialize_engine(rank, "zero2-fp32")
    with pytest.raises(shardline.CheckpointError, match=message):
        engine.core.load(source)
    with pytest.raises(shardline.CheckpointError, match=message):
        engine.load_checkpoint(FOREIGN_DATA / "zero2-fp32")
