"""At stage 3, every read of a sharded weight returns its full values."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from shardline import UsageError
from support.models import Batch, Net, compute_net_loss
from support.reference import assert_bitwise_equal, assert_close

UNITS = {"units": ["blocks.*"]}
TIMEOUT_SECONDS = 30


@pytest.mark.ranks(2)
@pytest.mark.needs("torch>=2.4")
def test_graph_from_inside_gathered_outlives_the_context(rank):
    plain_model = copy.deepcopy(model := Net())
    engine = rank.create_engine(model, 3, zero=UNITS)
    with engine.gathered():
        penalty = model.blocks[1].up.weight.square().sum()
    engine.backward(compute_net_loss(model, Batch()))
    engine.backward(penalty)
    (
        compute_net_loss(plain_model, Batch()) + plain_model.blocks[1].up.weight.square().sum()
    ).backward()
    assert_close(engine.full_grad("blocks.1.up.weight"), plain_model.blocks[1].up.weight.grad)

    del penalty
    engine.backward(compute_net_loss(model, Batch()))
    assert engine.stats()["gathered_units"] == 0


def test_second_thread_gets_an_error_while_a_forward_pass_runs(rank):
    model = Net()
    expected = compute_net_loss(model, Batch()).detach()
    engine = rank.create_engine(model, 3, zero=UNITS)
    has_entered, may_continue = threading.Event(), threading.Event()

    def pause_forward(*_arguments):
        has_entered.set()
        may_continue.wait(TIMEOUT_SECONDS)

    handle = model.blocks[1].up.register_forward_pre_hook(pause_forward)
    with ThreadPoolExecutor(1) as pool:
        loss = pool.submit(compute_net_loss, model, Batch())
        assert has_entered.wait(TIMEOUT_SECONDS)
        for call in (
            lambda: compute_net_loss(model, Batch()),
            model.blocks[0].up.bias.sum,
            engine.step,
        ):
            with pytest.raises(UsageError, match="Another thread"):
                call()
        may_continue.set()
        assert_bitwise_equal(loss.result().detach(), expected)
    handle.remove()
    assert_bitwise_equal(compute_net_loss(model, Batch()).detach(), expected)


@pytest.mark.parametrize("operation", ["state_dict", "step"])
def test_function_call_count_is_linear_in_the_tensor_count(rank, operation):
    def count_calls(tensor_count):
        model = nn.ParameterList(torch.ones(4) for _ in range(tensor_count))
        engine = rank.create_engine(model, 3)
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            model.state_dict() if operation == "state_dict" else engine.step()
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(400) <= 4 * count_calls(100)


def test_parameters_have_distinct_addresses(rank):
    rank.create_engine(model := Net(), 3, zero=UNITS)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert len(set(addresses)) == len(addresses)
