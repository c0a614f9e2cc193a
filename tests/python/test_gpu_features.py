"""Comm hooks, experts, checkpoints, initialize() and the Trainer, on GPUs."""

import copy

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from support import deepspeed_scripts
from support.checkpointing import StatefulBlock, snapshot_full_state
from support.gpu import (
    DEVICE_TYPE,
    compute_language_loss,
    compute_net_loss,
    create_device_harness,
    select_device,
)
from support.models import Batch, Net, clone_weights
from support.reference import assert_bitwise_equal, assert_close, train

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_python_comm_hook(rank, stage):
    harness = create_device_harness(select_device(rank.index), rank, Net(), stage)
    harness.engine.register_comm_hook(None, default_hooks.allreduce_hook)
    harness.train(micro_batch_count=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "hook",
    [
        {"type": "bf16"},
        {"type": "int8_per_channel"},
        {"type": "powersgd", "rank": 64, "start_step": 0, "min_compression_rate": 0},
    ],
    ids=lambda hook: hook["type"],
)
def test_lossy_hook_approximates_gradient(rank, hook):
    harness = create_device_harness(select_device(rank.index), rank, Net(), reducer={"hook": hook})
    harness.backward()
    for name in harness.reference.masters:
        exact = harness.reference.get_gradient(name)
        assert (harness.engine.full_grad(name) - exact).norm() < 0.03 * exact.norm(), name


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "tier"), [(1, "none"), (3, "nvme")])
@pytest.mark.needs("transformers>=5")
def test_expert_parallelism(rank, stage, tier):
    # Imported here, since the import may initialize CUDA.
    from support.transformers_models import create_mixtral

    (model := create_mixtral()).set_experts_implementation("eager")
    options = {"loss_fn": compute_language_loss, "experts": {"parallel_size": 2}}
    create_device_harness(select_device(rank.index), rank, model, stage, tier, **options).train()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (2, "cpu"), (3, "nvme")])
def test_run_with_dropout_resumes_bitwise(rank, stage, tier, moments):
    def create_model_and_engine():
        sections = {"device": DEVICE_TYPE, "precision": "bf16", "optimizer": {"moments": moments}}
        return (model := Net(StatefulBlock)), rank.create_engine(model, stage, tier, **sections)

    select_device(rank.index)
    model, engine = create_model_and_engine()
    train(model, engine, rank, loss_fn=compute_net_loss)
    engine.save(rank.directory / "saved")
    train(model, engine, rank, loss_fn=compute_net_loss)

    resumed = create_model_and_engine()
    resumed[1].load(rank.directory / "saved")
    train(*resumed, rank, loss_fn=compute_net_loss)
    assert_bitwise_equal(snapshot_full_state(*resumed), snapshot_full_state(model, engine))


@pytest.mark.ranks(2)
@pytest.mark.needs("transformers>=5")
def test_export_loads_as_plain_model(rank):
    from support.transformers_models import create_llama

    device = select_device(rank.index)
    engine = rank.create_engine(model := create_llama(), 3, "cpu", device=DEVICE_TYPE)
    train(model, engine, rank, loss_fn=compute_language_loss)
    engine.export(rank.directory / "model")
    plain_model = type(model).from_pretrained(rank.directory / "model").to(device)
    assert_bitwise_equal(clone_weights(plain_model), clone_weights(model))


@pytest.mark.parametrize("stage", [1, 3])
def test_initialize_matches_torch_accumulation_and_clipping(rank, stage):
    reference_model = copy.deepcopy(model := Net()).to(select_device(rank.index))
    config = deepspeed_scripts.create_config(stage)
    config["shardline"]["device"] = DEVICE_TYPE
    engine, *_ = deepspeed_scripts.initialize_engine(rank, model, config)
    for batch_index in range(2):
        engine.backward(compute_net_loss(engine, Batch(0, batch_index)))
        engine.step()
        (compute_net_loss(reference_model, Batch(0, batch_index)) / 2).backward()
    torch.nn.utils.clip_grad_norm_(reference_model.parameters(), config["gradient_clipping"])
    torch.optim.AdamW(reference_model.parameters(), **deepspeed_scripts.ADAM).step()
    for name, weight in clone_weights(model).items():
        assert_close(weight, reference_model.get_parameter(name).detach(), name)


@pytest.mark.parametrize(("stage", "tier"), [(2, "cpu"), (3, "nvme")])
@pytest.mark.needs("transformers>=5", "accelerate")
def test_trainer_matches_stock_trainer(rank, stage, tier):
    from support import trainers
    from support.transformers_models import create_llama

    def run_trainer(directory_name, config=None):
        args = trainers.create_arguments(
            rank, directory_name, use_cpu=DEVICE_TYPE == "cpu", **trainers.ADAM
        )
        args._n_gpu = min(args.n_gpu, 1)  # Otherwise the Trainer would use DataParallel.
        trainer = trainers.create_trainer(rank, model, args, config)
        trainer.train()
        return trainer

    model = create_llama()
    stock = run_trainer("stock")
    sharded = run_trainer(
        "sharded", trainers.create_sharding_config(rank, stage, tier, device=DEVICE_TYPE)
    )
    assert sharded.engine.device.type == DEVICE_TYPE
    trainers.assert_same_logs(sharded, stock)
