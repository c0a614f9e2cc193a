"""Step semantics: accumulation, overflow, clipping, loss scales, groups and schedules."""

import functools
import warnings

import pytest
import torch

import shardline
from support.markers import requires_cpu_fp16
from support.models import Batch, Net, Vectors, compute_net_loss
from support.ranks import STAGES, TIERS
from support.reference import ParityHarness, assert_bitwise_equal, snapshot_state, train

parametrize_stages = pytest.mark.parametrize("stage", STAGES)


@pytest.mark.ranks(2)
@parametrize_stages
def test_step_clears_gradients(rank, stage):
    model = Net()
    engine = rank.create_engine(model, stage, precision="bf16", optimizer={"lr": 0})
    norms = train(
        model, engine, rank, 5, loss_fn=lambda m, batch: compute_net_loss(m, Batch(batch.rank))
    )
    assert norms[0] > 0
    assert norms == norms[:1] * 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tier", TIERS)
@parametrize_stages
def test_accumulates_when_only_last_micro_batch_of_rank_1_is_nonzero(rank, stage, tier):
    harness = ParityHarness(rank, Vectors(300, 7), stage, tier)
    for micro_batch_count in (1, 3, 2):
        for _ in range(micro_batch_count - 1):
            harness.backward(lambda model, batch: model(0.0))
        harness.backward(lambda model, batch: model(batch.create_values(307) * batch.rank))
        assert harness.step().grad_norm > 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@parametrize_stages
def test_no_sync_defers_communication_and_preserves_gradients(rank, stage, precision):
    harness = ParityHarness(rank, Net(), stage, precision=precision)
    sent_bytes = harness.engine.stats()["sent_bytes"]
    for ends_inside in (False, True):
        with harness.engine.no_sync():
            harness.backward()
            with harness.engine.no_sync():
                harness.backward(plain_backward=True)
        if not ends_inside:
            assert (harness.engine.stats()["sent_bytes"] == sent_bytes) == (stage < 2)
            harness.backward()
        harness.step()


@pytest.mark.ranks(2)
@parametrize_stages
def test_plain_torch_training_loop(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    harness.train(micro_batch_count=2, plain_backward=True)
    compute_net_loss(harness.model, Batch(rank.index, 99)).backward()
    harness.engine.optimizer.zero_grad()
    harness.train(1, plain_backward=True)


def test_closure_runs_before_step(rank):
    model = Vectors(3)
    engine = rank.create_engine(model)
    with torch.no_grad():
        assert engine.optimizer.step(lambda: model(1.0).backward() or "loss") == "loss"
    assert engine.full_state("vectors.0")["step"] == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@parametrize_stages
def test_all_ranks_skip_step_if_one_has_non_finite_gradient(rank, stage, precision):
    def compute_loss(model, batch):
        return model(batch.create_values(200))

    scale = {"type": "fixed", "initial": 4}
    harness = ParityHarness(
        rank,
        Vectors(200),
        stage,
        "nvme",
        loss_fn=compute_loss,
        precision=precision,
        loss_scale=scale,
    )
    harness.train(1)
    before = snapshot_state(harness.model, harness.engine)
    for non_finite_value in (torch.inf, torch.nan):
        slope = torch.ones(200)
        slope[-1] = non_finite_value if rank.index == 0 else 1  # Rank 1 owns this element.
        harness.engine.backward(harness.model(slope))
        assert harness.engine.step().skipped
        assert_bitwise_equal(snapshot_state(harness.model, harness.engine), before)
    harness.train(1)
    assert harness.engine.stats()["skipped_steps"] == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("norm", "clipped_norm"), [(0.1, 0.1), (10, 1)])
def test_clipping_only_reduces_gradient_norm(rank, norm, clipped_norm):
    model = Vectors(400)
    engine = rank.create_engine(model, max_grad_norm=1, optimizer={"betas": [0, 0]})
    engine.backward(model(norm / 20))
    assert engine.step().grad_norm == pytest.approx(norm, rel=1e-5)
    gradient = engine.full_state("vectors.0")["exp_avg"]
    assert gradient.norm().item() == pytest.approx(clipped_norm, rel=1e-5)


@pytest.mark.ranks(2)
@parametrize_stages
def test_changing_loss_scale_does_not_change_unscaled_gradient(rank, stage):
    model = Vectors(9)
    scale = {"initial": 1 << 14, "growth_interval": 1}
    engine = rank.create_engine(
        model, stage, precision="fp16", loss_scale=scale, optimizer={"betas": [0, 0]}
    )
    reports = []
    for _ in range(5):
        engine.backward(model(0.5))
        reports.append(engine.step())
        assert engine.full_state("vectors.0")["exp_avg"].tolist() == [0.5] * 9
    assert [r.loss_scale for r in reports] == [1 << n for n in (14, 15, 16, 17, 16)]
    assert [r.skipped for r in reports] == [False, False, False, True, False]


@pytest.mark.ranks(2)
@requires_cpu_fp16
def test_fp16_autocast_with_a_dynamic_scale(rank):
    def compute_loss(model, batch):
        with torch.autocast("cpu", torch.float16):
            return compute_net_loss(model, batch)

    ParityHarness(
        rank, Net(), 3, loss_fn=compute_loss, loss_scale={"type": "dynamic", "initial": 256}
    ).train()


@pytest.mark.ranks(2)
@parametrize_stages
def test_normal_empty_and_frozen_groups_under_a_torch_scheduler(rank, stage):
    def create_groups(tensors):
        def select_by_prefix(prefix):
            return [tensor for name, tensor in tensors.items() if name.startswith(prefix)]

        return [
            {"params": select_by_prefix("blocks"), "lr": 0.02, "name": "body"},
            {"params": []},
            {"params": select_by_prefix("embed")},
            {"params": select_by_prefix("head"), "weight_decay": 0, "eps": 1e-2},
        ]

    model = Net()
    model.embed.requires_grad_(False)
    harness = ParityHarness(rank, model, stage, groups=create_groups)
    optimizers = harness.engine.optimizer, harness.reference.optimizer
    # OneCycleLR also schedules beta1.
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, [0.1, 1, 1, 0.03], 10) for o in optimizers]
    for _ in range(3):
        harness.backward()
        assert harness.step().lr == pytest.approx(schedulers[1].get_last_lr()[0])
        for scheduler in schedulers:
            scheduler.step()
    assert [len(group["params"]) for group in optimizers[0].param_groups] == [12, 0, 1, 2]
    assert optimizers[0].param_groups[0]["name"] == "body"


def test_parameters_outside_groups_are_not_updated(rank):
    model = Net()
    before = model.embed.weight.detach().clone()
    engine = rank.create_engine(model, 3, param_groups=model.head.parameters())
    train(model, engine, rank)
    assert torch.equal(model.embed.weight, before)
    assert engine.full_state("head.bias")["step"] == 2


@pytest.mark.parametrize("schedule_type", ["constant", "linear", "cosine"])
@pytest.mark.needs("transformers>=5")
def test_config_schedules_match_transformers(rank, schedule_type):
    import transformers

    schedule = {"type": schedule_type, "warmup_steps": 2} | (
        {} if schedule_type == "constant" else {"total_steps": 7}
    )
    harness = ParityHarness(rank, Net(), schedule=schedule)
    name = "constant_with_warmup" if schedule_type == "constant" else schedule_type
    scheduler = transformers.get_scheduler(name, harness.reference.optimizer, 2, 7)
    for _ in range(8):
        harness.backward()
        assert harness.step().lr == pytest.approx(scheduler.get_last_lr()[0])
        scheduler.step()
        harness.engine.backward(compute_net_loss(harness.model, Batch()) * torch.nan)
        assert harness.engine.step().skipped  # A skipped step does not advance the schedule.


@pytest.mark.ranks(2)
@parametrize_stages
def test_unused_block_is_not_updated(rank, stage):
    harness = ParityHarness(rank, Net(), stage, "nvme")
    for block_order in [(0, 1, 2), (0, 2), (0, 1, 2), (2, 0), (1, 1, 0)]:
        harness.train(1, loss_fn=functools.partial(compute_net_loss, block_order=block_order))
    assert harness.engine.full_state("blocks.1.up.weight")["step"] == 3


@parametrize_stages
def test_parameter_can_be_frozen_and_unfrozen(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    for trainable in (False, True):
        for model in (harness.model, harness.reference.model):
            model.blocks[1].requires_grad_(trainable)
        harness.train(1)
    assert harness.engine.full_state("blocks.1.up.weight")["step"] == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("plain_backward", [False, True])
@parametrize_stages
def test_step_raises_after_failed_backward_until_zero_grad(rank, stage, plain_backward):
    def raise_error(gradient):
        raise KeyError("in backward")

    def call_block(block, x):
        if block is harness.model.blocks[1]:
            x.register_hook(raise_error)
        return block(x)

    harness = ParityHarness(rank, Net(), stage)
    loss = compute_net_loss(harness.model, Batch(rank.index), call_block=call_block)
    with pytest.raises(KeyError, match="in backward"):
        loss.backward() if plain_backward else harness.engine.backward(loss)
    with pytest.raises(shardline.UsageError, match=r"backward pass raised an exception.*zero_grad"):
        harness.engine.step()
    harness.engine.optimizer.zero_grad()
    harness.train(plain_backward=plain_backward)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@parametrize_stages
def test_training_continues_after_forward_raises(rank, stage, error):
    def raise_error(*args):
        raise error

    harness = ParityHarness(rank, Net(), stage)
    with harness.model.blocks[1].down.register_forward_hook(raise_error), pytest.raises(error):
        compute_net_loss(harness.model, Batch())
    harness.train()
    # torch.func.grad raises if saved-tensor hooks are still installed.
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1


@pytest.mark.ranks(2)
def test_skipped_steps_warn_once_and_raise_at_the_limit(rank):
    engine = rank.create_engine(model := Vectors(1))

    def run_steps(slopes):
        for slope in slopes:
            engine.backward(model(slope))
            engine.step()

    with pytest.warns(UserWarning, match="Step 1 was skipped") as caught:
        run_steps([torch.inf] * 49 + [1.0])
    assert len(caught) == 1
    expected = snapshot_state(model, engine)
    with pytest.warns(UserWarning, match="Step 51 was skipped"):
        run_steps([torch.inf] * 49)
    with pytest.raises(shardline.UsageError, match=r"50 consecutive steps.*learning rate"):
        run_steps([torch.inf])
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_bitwise_equal(snapshot_state(model, engine), expected)

    engine.save(rank.directory / "checkpoint")
    engine.load(rank.directory / "checkpoint")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="Step 101 was skipped"):
            run_steps([torch.inf])
        run_steps([1.0])
    assert engine.stats()["skipped_steps"] == 100
