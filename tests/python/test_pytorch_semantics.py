"""Every operation behaves as in PyTorch, or raises before the step changes any state.

SHARDLINE_SEEDS=1000 runs that many random sequences for each stage and world size.
"""

import os
import random

import pytest
import torch

import shardline
from support import operations
from support.models import clone_weights
from support.operations import REJECTED, SUPPORTED, OperationHarness, TrainingRun
from support.ranks import STAGES
from support.reference import assert_bitwise_equal

SEED_COUNT = int(os.environ.get("SHARDLINE_SEEDS", 12))
SEQUENCE_LENGTH = 16
# Without it, a tensor that aliased a parameter before `.data` was assigned raises on its next use.
CAN_RELOCATE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

pytestmark = pytest.mark.needs("torch>=2.7")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (2, "cpu"), (3, "none")])
@pytest.mark.parametrize("operation", SUPPORTED)
def test_supported_operation_matches_pytorch(rank, operation, stage, tier):
    harness = OperationHarness(rank, stage, tier)
    harness.apply(
        TrainingRun.train, operation, TrainingRun.backward, TrainingRun.train, TrainingRun.train
    )
    if operation is operations.assign_data_and_keep_both_tensors and not CAN_RELOCATE_STORAGE:
        with pytest.raises(RuntimeError, match=r"aliased 'blocks\.0\.down\.weight'"):
            harness.actual.observed.pop(0).sum()
        harness.expected.observed.pop(0)
    harness.assert_equal()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    "operation",
    [
        operations.keep_state_dict,
        operations.share_memory,
        operations.assign_a_flat_vector,
    ],
)
def test_operation_before_the_engine_exists_keeps_its_effect(rank, operation, stage):
    harness = OperationHarness(rank, stage, before_engine=[operation])
    harness.apply(TrainingRun.train, operations.write_in_place, TrainingRun.train)
    harness.assert_equal()


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("operation", REJECTED)
def test_rejected_operation_changes_no_weight(rank, operation, stage):
    run = OperationHarness(rank, stage).actual
    run.train()
    embedding = run.model.embed.weight.detach().clone()
    run.backward()
    with pytest.raises(shardline.UsageError, match=REJECTED[operation]):  # noqa: PT012
        operation(run)
        run.optimizer.step()
    assert_bitwise_equal(clone_weights(run.model)["embed.weight"].float(), embedding)


@pytest.mark.skipif(not CAN_RELOCATE_STORAGE, reason="this torch cannot relocate a storage")
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", STAGES)
def test_random_sequences_match_pytorch_or_raise(rank, stage):
    def run_sequence(seed):
        """Returns the number of steps that matched."""
        generator = random.Random(seed * 4 + stage)
        torch.manual_seed(seed)
        harness = OperationHarness(rank, stage, generator.choice(["none", "cpu", "nvme"]))
        # A cast makes plain PyTorch raise too, in combination with some others.
        rejected = [
            operation for operation in REJECTED if operation is not operations.cast_the_model
        ]
        pools = [SUPPORTED, [TrainingRun.backward], [TrainingRun.train], rejected]
        pools = generator.choices(pools, [12, 2, 5, 0.5], k=SEQUENCE_LENGTH)
        sequence = [*map(generator.choice, pools), TrainingRun.train]
        step_count = 0
        try:
            for operation in sequence:
                harness.apply(operation)
                if operation is TrainingRun.train:
                    harness.assert_equal()
                    step_count += 1
        except shardline.Error:
            pass
        except Exception as error:
            names = [operation.__name__ for operation in sequence]
            raise AssertionError(f"seed {seed}, after {step_count} steps of {names}") from error
        finally:
            harness.engine.close()
        return step_count

    assert sum(map(run_sequence, range(SEED_COUNT))) > 2 * SEED_COUNT
