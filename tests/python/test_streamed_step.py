"""The update that is still running when step() returns is not observable.

Each test acts immediately after a step, with and without overlap, and compares the results bitwise.
"""

import copy
import functools
import io
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from support.models import Batch, Net, clone_weights, compute_net_loss
from support.ranks import STAGES
from support.reference import assert_bitwise_equal, snapshot_state, train

LAST_UPDATED = "blocks.2.down.weight"  # The update reaches it last.
parametrize_stages = pytest.mark.parametrize("stage", STAGES)


def create_model_and_engine(rank, stage, tier="nvme", **offload):
    torch.manual_seed(0)
    model = Net(width=256)
    return model, rank.create_engine(
        model, stage, tier, offload=offload, reducer={"bucket_size": "1MiB"}
    )


def assert_overlap_is_unobservable(rank, stage, run_scenario, tier="nvme"):
    """`run_scenario` receives the model, the engine and a function that runs one step."""
    results = []
    for offload in ({}, {"overlap": False}):
        model, engine = create_model_and_engine(rank, stage, tier, **offload)
        results.append(
            run_scenario(model, engine, functools.partial(train, model, engine, rank, 1))
        )
        dist.barrier()
        engine.close()
    assert_bitwise_equal(*results)


@pytest.mark.parametrize("stage", [0, 3])
def test_update_continues_after_step_returns_unless_overlap_is_off(rank, stage):
    def measure_bytes_written_after_step(**offload):
        model, engine = create_model_and_engine(rank, stage, **offload)
        train(model, engine, rank, 1)
        before = engine.stats()["disk_written_bytes"]
        engine.synchronize()
        return engine.stats()["disk_written_bytes"] - before

    assert any(measure_bytes_written_after_step() > 0 for _ in range(5))
    assert measure_bytes_written_after_step(overlap=False) == 0


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@parametrize_stages
def test_consecutive_steps(rank, stage, tier):
    def run_scenario(model, engine, run_step):
        return (
            run_step(micro_batch_count=2),
            run_step(),
            run_step(),
            engine.full_state(LAST_UPDATED),
            clone_weights(model),
        )

    assert_overlap_is_unobservable(rank, stage, run_scenario, tier)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_one_rank_reads_while_the_other_waits(rank, stage):
    def run_scenario(model, engine, run_step):
        states = []
        for reader in range(2):
            run_step()
            if rank.index == reader:
                states.append({name: t.clone() for name, t in model.state_dict().items()})
            dist.barrier()
        return states, run_step()

    assert_overlap_is_unobservable(rank, stage, run_scenario)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_moving_average_over_existing_aliases(rank, stage):
    def run_scenario(model, engine, run_step):
        aliases = [p.detach() for p in model.blocks[2].parameters()] if rank.index == 0 else []
        aliases.append(model.head.weight.data[1:])
        average = [alias.clone() for alias in aliases]
        for _ in range(2):
            run_step()
            torch._foreach_lerp_(average, aliases, 0.5)
        assert_bitwise_equal(aliases[-1], model.head.weight.data[1:])
        return average

    assert_overlap_is_unobservable(rank, stage, run_scenario)


@pytest.mark.ranks(2)
@parametrize_stages
def test_external_writes_after_step(rank, stage):
    def run_scenario(model, engine, run_step):
        first = clone_weights(model)
        run_step()
        model.get_parameter(LAST_UPDATED).data.mul_(0.5)
        run_step()
        model.get_parameter(LAST_UPDATED).data = first[LAST_UPDATED] * 2
        run_step()
        written = clone_weights(model)
        run_step()
        model.load_state_dict(first)
        assert_bitwise_equal(clone_weights(model), first)
        return written, run_step(), clone_weights(model)

    assert_overlap_is_unobservable(rank, stage, run_scenario)


@pytest.mark.ranks(2)
@parametrize_stages
def test_loss_reads_weights_without_calling_their_modules(rank, stage):
    def compute_loss(model, batch):
        penalty = model.get_parameter(LAST_UPDATED).square().mean()
        hidden = model.blocks[0](nn.functional.embedding(batch.create_tokens(), model.embed.weight))
        return penalty + (hidden @ model.head.weight.T).square().mean()

    assert_overlap_is_unobservable(
        rank,
        stage,
        lambda m, e, run_step: (
            run_step(),
            run_step(loss_fn=compute_loss),
            run_step(loss_fn=compute_loss),
        ),
    )


def pickle_round_trip(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.ranks(2)
@parametrize_stages
def test_copies_and_close(rank, stage):
    def run_scenario(model, engine, run_step):
        results = []
        for copy_fn in (copy.deepcopy, pickle_round_trip):
            run_step()
            model_copy = copy_fn(model)
            assert {type(parameter) for parameter in model_copy.parameters()} == {nn.Parameter}
            results += [clone_weights(model_copy), compute_net_loss(model_copy, Batch())]
        run_step()
        results.append(pickle_round_trip(model.state_dict()))
        run_step()
        engine.close(gather=stage == 3)
        return results, clone_weights(model), compute_net_loss(model, Batch())

    assert_overlap_is_unobservable(rank, stage, run_scenario)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_forked_child_sees_updated_weights(rank, stage):
    def run_scenario(model, engine, run_step):
        file = rank.directory / f"child{rank.index}"
        child = multiprocessing.get_context("fork").Process(
            target=lambda: torch.save(
                (clone_weights(model), compute_net_loss(model, Batch())), file
            )
        )
        run_step()
        child.start()
        child.join()
        assert child.exitcode == 0
        return torch.load(file), run_step()

    assert_overlap_is_unobservable(rank, stage, run_scenario)


def alias_through_data(parameter):
    other = torch.empty(0)
    other.data = parameter
    return other


BYPASSES = {
    "tensor": torch.tensor,
    "as_tensor": lambda p: torch.as_tensor(p, dtype=torch.float64),
    "as_subclass": lambda p: p.as_subclass(torch.Tensor),
    "data": alias_through_data,
    "to_dlpack": lambda p: from_dlpack(to_dlpack(p)),
    "script": lambda p: torch.jit.CompilationUnit("def f(x):\n  return x * 1\n").f(p),
    "vmap": torch.vmap(lambda row: row * 1),
}


@pytest.mark.needs("torch>=2.6")
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", BYPASSES)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_torch_function_bypass_returns_updated_value_or_names_parameter(rank, stage, name):
    model, engine = create_model_and_engine(rank, stage)
    train(model, engine, rank, 1)
    parameter = model.get_parameter(LAST_UPDATED)
    try:
        result = BYPASSES[name](parameter).detach().float().clone()
    except RuntimeError as error:
        result = str(error)
    if isinstance(result, str):
        assert LAST_UPDATED in result
        engine.synchronize()
        result = BYPASSES[name](parameter).detach().float()
    assert_bitwise_equal(result, engine.full_state(LAST_UPDATED)["master"])


@pytest.mark.needs("torch<2.6")
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", BYPASSES)
def test_torch_function_bypass_returns_updated_value_or_nan_before_torch_2_6(rank, name):
    model, engine = create_model_and_engine(rank, 2)
    train(model, engine, rank, 1)
    before_sync = BYPASSES[name](model.get_parameter(LAST_UPDATED)).detach().float().clone()
    engine.synchronize()
    after_sync = BYPASSES[name](model.get_parameter(LAST_UPDATED)).detach().float()
    assert_bitwise_equal(after_sync, engine.full_state(LAST_UPDATED)["master"])
    assert before_sync.isnan().all() or torch.equal(before_sync, after_sync)


@pytest.mark.parametrize(
    "block_orders", [[(0, 1), (0,), (1,), (0, 1)], [(0, 1, 2), (2,), (0,), (1, 2)]]
)
def test_prefetched_state_of_unused_block_is_not_reused(rank, block_orders):
    results = []
    for tier in ("cpu", "nvme"):
        torch.manual_seed(0)
        model = Net()
        model.embed.requires_grad_(False)
        model.head.requires_grad_(False)
        engine = rank.create_engine(model, 2, tier, reducer={"bucket_size": "1MiB"})
        for batch_index, block_order in enumerate(block_orders):
            engine.backward(compute_net_loss(model, Batch(0, batch_index), block_order=block_order))
            engine.step()
        results.append(snapshot_state(model, engine))
    assert_bitwise_equal(*results)
