"""A resumed run equals the uninterrupted run, and checkpoints load on any layout."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from support.checkpointing import (
    StatefulBlock,
    load_result,
    run_in_new_processes,
    run_steps,
    save_result,
    snapshot_full_state,
)
from support.markers import FP16
from support.models import Batch, Net, Vectors, clone_weights
from support.ranks import STAGES, TIERS
from support.reference import assert_bitwise_equal, snapshot_state, train

SETTINGS = {
    "schedule": {"type": "cosine", "warmup_steps": 2, "total_steps": 12},
    "loss_scale": {"type": "dynamic", "initial": 64, "growth_interval": 2},
    "max_grad_norm": 0.5,
}


def create_model_and_engine(rank, stage, tier, **sections):
    model = Net(StatefulBlock)
    offload = {"parameters": tier if stage == 3 else "none", **sections.pop("offload", {})}
    return model, rank.create_engine(model, stage, tier, offload=offload, **SETTINGS, **sections)


def assert_exact_resume(rank, *args, save_step=3, **sections):
    model, engine = create_model_and_engine(rank, *args, **sections)
    torch.manual_seed(rank.index)
    run_steps(model, engine, rank, range(save_step))
    engine.save(rank.directory / "saved")
    later_steps = range(save_step, save_step + 3)
    expected = run_steps(model, engine, rank, later_steps), snapshot_full_state(model, engine)

    model, engine = create_model_and_engine(rank, *args, **sections)
    engine.load(rank.directory / "saved")
    assert run_steps(model, engine, rank, later_steps) == expected[0]
    assert_bitwise_equal(snapshot_full_state(model, engine), expected[1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("precision", ["fp32", "bf16", FP16])
def test_resumes_bitwise(rank, stage, tier, precision):
    assert_exact_resume(rank, stage, tier, precision=precision)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "tier"), [(0, "cpu"), (2, "none"), (3, "nvme")])
def test_resumes_bitwise_with_int8_moments(rank, stage, tier):
    assert_exact_resume(rank, stage, tier, precision="bf16", optimizer={"moments": "int8"})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("hook", ["powersgd", "batched_powersgd"])
def test_resumes_bitwise_with_stateful_comm_hook(rank, stage, hook):
    reducer = {"bucket_size": "8KiB", "hook": {"type": hook, "rank": 1, "start_step": 1}}
    assert_exact_resume(rank, stage, "none", reducer=reducer)


@pytest.mark.parametrize("save_step", [0, 1, 4, 5, 6, 7])
@pytest.mark.parametrize("precision", ["bf16", FP16])
def test_resumes_bitwise_at_each_gradient_log_phase(rank, save_step, precision):
    assert_exact_resume(rank, 2, "nvme", precision=precision, save_step=save_step)


@pytest.mark.parametrize("budget", ["1MiB", "2MiB"])
def test_saves_and_loads_do_not_change_partly_cached_run(rank, budget):
    def run_training(tier, after_step, **sections):
        torch.manual_seed(0)
        model = Net(width=120)
        sections["reducer"] = {"bucket_size": "32KiB"}
        engine = rank.create_engine(model, 3, tier, precision="bf16", **sections)
        for step_index in range(7):
            run_steps(model, engine, rank, [step_index])
            after_step(model, engine, step_index)
        return snapshot_state(model, engine)

    def save_and_roll_back(model, engine, step_index):
        engine.save(rank.directory / "saved")
        if step_index in (0, 5):
            run_steps(model, engine, rank, [8, 9])
            engine.load(rank.directory / "saved")

    offload = {"parameters": "nvme", "host_memory": budget}
    assert_bitwise_equal(
        run_training("nvme", save_and_roll_back, offload=offload),
        run_training("none", lambda *_: 0),
    )


def sample_rngs():
    return [torch.rand(1).item(), random.random(), np.random.rand()]


def save_mid_run(rank, directory, sections):
    model, engine = create_model_and_engine(rank, 2, "nvme", **sections)
    torch.manual_seed(rank.index)
    run_steps(model, engine, rank, range(3))
    engine.save(directory / "saved", {"rank": rank.index})
    save_result(rank, directory, "middle", snapshot_full_state(model, engine))
    run_steps(model, engine, rank, range(3, 6))
    save_result(rank, directory, "end", [snapshot_full_state(model, engine), sample_rngs()])


def resume_training(rank, directory, sections):
    model, engine = create_model_and_engine(rank, 2, "nvme", **sections)
    assert engine.load(directory / "saved") == {"rank": rank.index}
    run_steps(model, engine, rank, range(3, 6))
    assert_bitwise_equal(
        [snapshot_full_state(model, engine), sample_rngs()],
        load_result(directory, "end", rank.index),
    )


def load_on_different_layout(rank, directory, sections):
    stage, tier = {1: (0, "cpu"), 3: (3, "nvme"), 4: (1, "none")}[rank.world_size]
    model, engine = create_model_and_engine(
        rank, stage, tier, reducer={"bucket_size": "3KiB"}, **sections
    )
    samples = []
    for _ in range(2):
        assert engine.load(directory / "saved") == {"rank": 0}
        assert_bitwise_equal(
            snapshot_full_state(model, engine), load_result(directory, "middle", 0)
        )
        samples.append(sample_rngs())
        run_steps(model, engine, rank, [3])
    assert samples[0] == samples[1]
    save_result(rank, directory, "samples", samples[0])


@pytest.mark.launcher
@pytest.mark.parametrize(("precision", "moments"), [("bf16", "int8"), ("fp32", "fp32")])
def test_new_processes_resume_on_2_ranks_and_load_on_1_3_and_4(tmp_path, precision, moments):
    sections = {"precision": precision, "optimizer": {"moments": moments}}
    run_in_new_processes(save_mid_run, 2, tmp_path, sections=sections)
    run_in_new_processes(resume_training, 2, tmp_path, sections=sections)
    for world_size in (1, 3, 4):
        run_in_new_processes(load_on_different_layout, world_size, tmp_path, sections=sections)
    assert (
        len({value for index in range(4) for value in load_result(tmp_path, "samples", index)})
        == 12
    )


@pytest.mark.ranks(2)
def test_loads_with_different_moments_dtype_and_precision(rank):
    def load_and_save(name, **sections):
        engine = rank.create_engine(model := Net(), 3, "nvme", **sections)
        engine.load(rank.directory / name)
        engine.save(rank.directory / "again")
        return snapshot_state(model, engine)

    engine = rank.create_engine(model := Net(), precision="bf16")
    train(model, engine, rank)
    engine.save(rank.directory / "saved")
    exact = snapshot_state(model, engine)
    fp32_state = load_and_save("saved", precision="fp32")
    assert_bitwise_equal(fp32_state["state"], exact["state"])
    assert_bitwise_equal(fp32_state["weights"], {n: s["master"] for n, s in exact["state"].items()})
    assert_bitwise_equal(load_and_save("again", precision="bf16"), exact)

    quantized = load_and_save("saved", precision="bf16", optimizer={"moments": "int8"})
    for name, state in exact["state"].items():
        assert_bitwise_equal(quantized["state"][name]["master"], state["master"])
        for key in ("exp_avg", "exp_avg_sq"):
            assert (
                0 < (quantized["state"][name][key] - state[key]).norm() < 0.05 * state[key].norm()
            )
    assert_bitwise_equal(load_and_save("again", precision="bf16"), quantized)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("precision", ["bf16", FP16])
def test_external_write_is_saved_and_loads_into_frozen_parameter(rank, stage, precision):
    engine = rank.create_engine(model := Net(), stage, "nvme", precision=precision)
    train(model, engine, rank)
    nn.init.constant_(model.head.bias, 0.25)
    engine.save(rank.directory / "saved")
    expected = snapshot_state(model, engine)["weights"]
    assert expected["head.bias"].eq(0.25).all()
    model = Net()
    model.embed.requires_grad_(False)
    engine = rank.create_engine(model, precision=precision)
    engine.load(rank.directory / "saved")
    assert_bitwise_equal(snapshot_state(model, engine)["weights"], expected)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", STAGES)
def test_tiny_and_empty_tensors_in_every_order(rank, stage):
    orders = [*itertools.permutations([5, 0, 11, 1]), (1,), (0, 257)]

    def create_model_and_engine(variant_index):
        model = nn.ModuleList(Vectors(*sizes) for sizes in orders)
        sections = {"precision": "bf16", "zero": {"units": ["Vectors"]}}
        return model, rank.create_engine(
            model, variant_index % 4, TIERS[variant_index % 3], **sections
        )

    def run_step(model, engine):
        slopes = [Batch(rank.index).create_values(sum(sizes)) for sizes in orders]
        engine.backward(sum(unit(slope) for unit, slope in zip(model, slopes, strict=True)))
        engine.step()
        return clone_weights(model)

    first, second = create_model_and_engine(stage), create_model_and_engine(stage + 1)
    run_step(*first)
    first[1].save(rank.directory / "saved")
    second[1].load(rank.directory / "saved")
    assert_bitwise_equal(run_step(*second), run_step(*first))
