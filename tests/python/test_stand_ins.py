"""Operations on the `.grad` placeholders behave as in PyTorch, or raise."""

import pytest
import torch
from torch import nn

from shardline import UsageError
from support.markers import requires_cpu_foreach
from support.models import Batch, Net, clone_weights, compute_net_loss
from support.reference import ParityHarness

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("stage", [0, 3])]


@pytest.mark.parametrize("foreach", [None, False, pytest.param(True, marks=requires_cpu_foreach)])
def test_rejects_torch_gradient_clipping(rank, stage, foreach):
    harness = ParityHarness(rank, Net(), stage)
    harness.backward()
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        with pytest.raises(UsageError, match=r"gradient of 'embed.weight'.*max_grad_norm"):
            clip(harness.model.parameters(), 1.0, foreach=foreach)
    harness.step()
    assert all(parameter.grad is None for parameter in harness.model.parameters())


@pytest.mark.parametrize("plain_backward", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_discards_accumulated_gradients(rank, stage, set_to_none, plain_backward):
    harness = ParityHarness(rank, Net(), stage, "cpu")
    for _ in range(2):
        loss = compute_net_loss(harness.model, Batch(rank.index, 99))
        loss.backward() if plain_backward else harness.engine.backward(loss)
        harness.model.zero_grad(set_to_none)
        harness.train(1, micro_batch_count=2, plain_backward=plain_backward)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_step_after_zero_grad_applies_no_gradient(rank, stage, set_to_none):
    model = Net()
    before = clone_weights(model)
    engine = rank.create_engine(model, stage)
    engine.backward(compute_net_loss(model, Batch()))
    model.zero_grad(set_to_none)
    assert engine.step().grad_norm == 0
    decay = 1 if set_to_none else 1 - 1e-2 * 0.1  # Adam skips None, but not zeros.
    torch.testing.assert_close(
        clone_weights(model),
        {name: decay * w for name, w in before.items()},
        rtol=0 if set_to_none else 1e-6,
        atol=0,
    )


@pytest.mark.parametrize("set_to_none", [False, True])
def test_rejects_partial_zero_grad(rank, stage, set_to_none):
    harness = ParityHarness(rank, Net(), stage)
    harness.engine.backward(compute_net_loss(harness.model, Batch()))
    harness.model.head.zero_grad(set_to_none)
    for call in (harness.engine.step, lambda: compute_net_loss(harness.model, Batch()).backward()):
        with pytest.raises(UsageError, match=r"'head.weight' was cleared.*all or none"):
            call()
    harness.model.zero_grad(set_to_none)
    harness.train(1)


def test_grad_placeholder_reports_shape_dtype_and_name(rank, stage):
    model = Net()
    rank.create_engine(model, stage).backward(compute_net_loss(model, Batch()))
    gradient = model.head.bias.grad
    assert (gradient.shape, gradient.dtype) == ((37,), torch.float32)
    assert "head.bias" in repr(gradient)


def test_zero_grad_after_a_plain_backward_that_raised_before_any_gradient(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    compute_net_loss(harness.model, Batch(9, 9)).backward()
    logits = harness.model(Batch().create_tokens())
    logits.grad_fn.register_prehook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        logits.sum().backward()
    harness.model.zero_grad()
    harness.train(1, plain_backward=True)
