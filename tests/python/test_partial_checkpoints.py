"""Checkpoints without their frozen parameters, and loads of only the weights."""

import json

import pytest
import torch
from torch import nn

import shardline
from support.checkpointing import (
    StatefulBlock,
    load_result,
    run_in_new_processes,
    run_steps,
    save_result,
    snapshot_full_state,
)
from support.models import Net, clone_weights
from support.reference import assert_bitwise_equal, snapshot_state, train


def create_adapted_model():
    """Its blocks are frozen except for biases, and it has a parameter that no engine manages."""
    torch.manual_seed(0)
    model = Net(width=150)
    for name, parameter in model.blocks.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    model.codes = nn.Parameter(
        torch.randint(256, (200_000,), dtype=torch.uint8), requires_grad=False
    )
    return model


def get_size(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def save_adapter(rank, directory):
    model = create_adapted_model()
    engine = rank.create_engine(model, 1, precision="bf16", reducer={"bucket_size": "64KiB"})
    train(model, engine, rank)
    engine.save(directory / "full")
    engine.save(directory / "adapter", exclude_frozen_parameters=True, blocking=False).wait()
    save_result(
        rank, directory, "state", (clone_weights(model), engine.full_state("blocks.0.up.bias"))
    )


def load_adapter(rank, directory):
    for stage, tier in [(0, "none"), (3, "nvme")]:
        model = create_adapted_model()
        offload = {"parameters": tier}
        engine = rank.create_engine(
            model, stage, tier, precision="bf16", offload=offload, reducer={"bucket_size": "20KiB"}
        )
        engine.load(directory / "adapter")
        actual = clone_weights(model), engine.full_state("blocks.0.up.bias")
        assert_bitwise_equal(actual, load_result(directory, "state", 0))


@pytest.mark.launcher
def test_checkpoint_without_frozen_parameters_is_small_and_loads_on_any_layout(tmp_path):
    run_in_new_processes(save_adapter, 2, tmp_path)
    frozen_size = 3 * 2 * 150 * 303 * 2 + 200_000
    assert get_size(tmp_path / "full") - get_size(tmp_path / "adapter") > 0.97 * frozen_size
    for world_size in (1, 3):
        run_in_new_processes(load_adapter, world_size, tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("element", r"'blocks\.2\.down\.weight', which has different values"),
        ("swap", r"'blocks\.2\.down\.weight', which has different values"),
        ("unmanaged", "'codes' was excluded as frozen, and has different values"),
        ("precision", "which is fp32 in the checkpoint but bf16 in the model"),
    ],
)
def test_load_rejects_different_frozen_weights_without_changing_state(rank, change, message):
    sections = {"reducer": {"bucket_size": "64KiB"}}
    engine = rank.create_engine(model := create_adapted_model(), 3, **sections)
    train(model, engine, rank)
    engine.save(rank.directory / "saved", exclude_frozen_parameters=True)

    model = create_adapted_model()
    values = model.blocks[2].down.weight.data.view(-1)
    if change == "element":
        values[-1] = values[-1].nextafter(torch.tensor(9.0))
    elif change == "swap":
        values[[0, 1024]] = values[[1024, 0]]
    elif change == "unmanaged":
        model.codes.data[5] += 1
    engine = rank.create_engine(
        model, 3, precision="bf16" if change == "precision" else "fp32", **sections
    )
    expected = clone_weights(model)
    with pytest.raises(shardline.CheckpointError, match=message):
        engine.load(rank.directory / "saved")
    assert_bitwise_equal(clone_weights(model), expected)


def test_parameter_of_second_optimizer_is_not_excluded(rank):
    model = create_adapted_model()
    engine = rank.create_engine(model, param_groups=list(model.head.parameters()))
    model.embed.weight.data += 1
    engine.save(rank.directory / "saved", exclude_frozen_parameters=True)
    resumed = create_adapted_model()
    rank.create_engine(resumed, param_groups=list(resumed.head.parameters())).load(
        rank.directory / "saved"
    )
    assert_bitwise_equal(clone_weights(resumed), clone_weights(model))


def test_checksum_matches_documented_formula(rank):
    xxhash = pytest.importorskip("xxhash")
    model = nn.ParameterDict({"frozen": nn.Parameter(torch.randn(2500), requires_grad=False)})
    rank.create_engine(model).save(rank.directory / "saved", exclude_frozen_parameters=True)

    def get_key(index):
        return xxhash.xxh3_64_intdigest(index.to_bytes(8, "little")) | 1

    all_bits = enumerate(model["frozen"].view(torch.int32).tolist())
    terms = (
        (bits % 2**32) * (get_key(i % 1024) % 2**32) * get_key(i // 1024) for i, bits in all_bits
    )
    manifest = json.loads((rank.directory / "saved" / "manifest.json").read_text())
    assert int(manifest["parameters"][0]["checksum"], 16) == sum(terms) % 2**64


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (2, "nvme"), (3, "cpu")])
def test_weights_only_loads_masters_and_buffers_and_preserves_optimizer_state(rank, stage, tier):
    engine = rank.create_engine(model := Net(StatefulBlock), 1, precision="bf16")
    run_steps(model, engine, rank, range(2))
    engine.optimizer.param_groups[0]["lr"] = 0.5
    engine.save(rank.directory / "saved", "extra")
    saved = snapshot_full_state(model, engine)

    engine = rank.create_engine(model := Net(StatefulBlock), stage, tier, precision="bf16")
    run_steps(model, engine, rank, range(6))
    previous = snapshot_full_state(model, engine)
    rng_state = torch.get_rng_state()
    assert engine.load(rank.directory / "saved", weights_only=True) == "extra"
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert engine.optimizer.param_groups[0]["lr"] == 0.01
    for name, state in previous["state"].items():
        state["master"] = saved["state"][name]["master"]
    expected = {**previous, "weights": saved["weights"], "buffers": saved["buffers"]}
    assert_bitwise_equal(snapshot_full_state(model, engine), expected)


def test_steps_after_weights_only_load_match_new_engine(rank):
    engine = rank.create_engine(model := Net(), precision="bf16")
    train(model, engine, rank)
    engine.save(rank.directory / "saved")
    reference = Net()
    reference.load_state_dict(
        {name: engine.full_state(name)["master"] for name in model.state_dict()}
    )
    reference_engine = rank.create_engine(reference, precision="bf16")
    engine = rank.create_engine(model := Net(), 3, "nvme", precision="bf16")
    engine.load(rank.directory / "saved", weights_only=True)
    train(reference, reference_engine, rank)
    train(model, engine, rank)
    assert_bitwise_equal(snapshot_state(model, engine), snapshot_state(reference, reference_engine))
