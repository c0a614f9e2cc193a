"""A single-process PyTorch reference, and a harness that compares an engine with it."""

import contextlib
import copy

import torch

from support.models import Batch, clone_weights, compute_net_loss

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_absmax(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0


def assert_close(actual, expected, label=""):
    """Asserts equality up to fp32 rounding error, relative to the absmax of `expected`."""
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0,
        atol=2e-5 * compute_absmax(expected) + 1e-12,
        msg=lambda text: f"{label}: {text}",
    )


def assert_bitwise_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def snapshot_state(model, engine):
    """Returns the weights and the optimizer state."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {"weights": clone_weights(model), "state": {n: engine.full_state(n) for n in names}}


def train(model, engine, rank, step_count=2, micro_batch_count=1, loss_fn=compute_net_loss):
    """Returns the gradient norm of each step."""
    norms = []
    for step in range(step_count):
        for micro_batch_index in range(micro_batch_count):
            engine.backward(
                loss_fn(model, Batch(rank.index, step * micro_batch_count + micro_batch_index))
            )
        norms.append(engine.step().grad_norm)
    return norms


class Reference:
    """torch's Adam on fp32 masters. Gradients are summed in fp32 and rounded once."""

    def __init__(self, model, world_size, config, groups):
        self.model = copy.deepcopy(model)
        self.parameters = dict(self.model.named_parameters())
        self.masters = {
            name: parameter.detach().float().clone()
            for name, parameter in self.parameters.items()
            if parameter.requires_grad
        }
        if "precision" in config:
            for parameter in self.parameters.values():
                parameter.data = parameter.data.to(DTYPES[config["precision"]])
        options = dict(config["optimizer"])
        adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[options.pop("type", "adamw")]
        self.optimizer = adam(groups(self.masters) if groups else self.masters.values(), **options)
        self.loss_scale = config.get("loss_scale", {}).get("initial", 1)
        self._max_norm = config.get("max_grad_norm")
        self._world_size = world_size
        self._gradient_sums = {}
        self._last_stepped = []

    def backward(self, loss_fn, batch_index):
        for rank in range(self._world_size):
            self.model.zero_grad()
            (loss_fn(self.model, Batch(rank, batch_index)).float() * self.loss_scale).backward()
            for name in self.masters:
                if (gradient := self.parameters[name].grad) is not None:
                    self._gradient_sums[name] = (
                        self._gradient_sums.get(name, 0) + gradient.to_dense().float()
                    )

    def discard_gradients(self):
        self._gradient_sums.clear()
        self._last_stepped = []

    def copy_gradients(self):
        return copy.deepcopy(self._gradient_sums)

    def restore_gradients(self, gradient_sums):
        self.discard_gradients()
        self._gradient_sums = copy.deepcopy(gradient_sums)

    def zero_grad(self, *, set_to_none, on_optimizer):
        """After a step, `.grad` is None, and only the optimizer knows which parameters had one."""
        if on_optimizer or self._gradient_sums:
            names = [*self._gradient_sums, *(self._last_stepped if on_optimizer else [])]
            self.discard_gradients()
            if not set_to_none:
                self._gradient_sums = {name: torch.zeros_like(self.masters[name]) for name in names}

    def end_step(self):
        self._last_stepped = list(self._gradient_sums)
        self._gradient_sums.clear()

    def get_gradient(self, name, tie_break=None):
        """Elements whose 16-bit rounding is ambiguous within fp32 error follow `tie_break`."""
        if name not in self._gradient_sums:
            return torch.zeros_like(self.masters[name])
        mean, dtype = self._gradient_sums[name] / self._world_size, self.parameters[name].dtype

        def round_and_unscale(values):
            return values.to(dtype).float() / self.loss_scale

        if tie_break is None or dtype is torch.float32:
            return round_and_unscale(mean)
        error = 3e-7 * compute_absmax(mean)
        return round_and_unscale(tie_break * self.loss_scale).clamp(
            round_and_unscale(mean - error), round_and_unscale(mean + error)
        )

    def step(self, gradients=None):
        gradients = gradients or {name: self.get_gradient(name) for name in self._gradient_sums}
        for name, master in self.masters.items():
            master.grad = gradients[name] if name in self._gradient_sums else None
        norm = torch.nn.utils.clip_grad_norm_(self.masters.values(), self._max_norm or torch.inf)
        self.optimizer.step()
        self.end_step()
        return norm

    def get_state(self, name):
        zeros = torch.zeros_like(master := self.masters[name])
        unused = {"exp_avg": zeros, "exp_avg_sq": zeros, "step": 0}
        return {"master": master, **unused, **self.optimizer.state.get(master, {})}


class ParityHarness:
    """Trains an engine and the reference in lockstep on every rank, and compares each step.

    `groups` creates parameter groups from a dict of tensors by name.
    """

    def __init__(self, rank, model, *args, loss_fn=compute_net_loss, groups=None, **sections):
        self.model = model
        self.reference = Reference(
            model, rank.world_size, rank.create_config(*args, **sections), groups
        )
        param_groups = groups and groups(dict(model.named_parameters()))
        self.engine = rank.create_engine(model, *args, param_groups=param_groups, **sections)
        self._rank = rank
        self._loss_fn = loss_fn
        self._batch_count = 0

    def backward(self, loss_fn=None, *, plain_backward=False):
        loss_fn = loss_fn or self._loss_fn
        self._batch_count += 1
        self.reference.backward(loss_fn, self._batch_count)
        loss = loss_fn(self.model, Batch(self._rank.index, self._batch_count))
        loss.backward() if plain_backward else self.engine.backward(loss)
        assert self.engine.stats()["gathered_units"] == 0

    def step(self):
        gradients = {}
        for name in self.reference.masters:
            actual = self.engine.full_grad(name)
            gradients[name] = self.reference.get_gradient(name, tie_break=actual)
            assert_close(actual, gradients[name], f"gradient of {name}")
        report = self.engine.step()
        assert not report.skipped
        assert_close(torch.tensor(report.grad_norm), self.reference.step(gradients), "norm")
        self.assert_state_matches()
        return report

    def train(self, step_count=2, micro_batch_count=1, loss_fn=None, **options):
        for _ in range(step_count):
            for _ in range(micro_batch_count):
                self.backward(loss_fn, **options)
            self.step()

    def set_reference_weight(self, name, values):
        """Applies an external write of parameter `name` to the reference."""
        self.reference.parameters[name].data.copy_(values)
        self.reference.masters[name].copy_(values)

    def assert_state_matches(self):
        with self.engine.gathered() if self.engine.expert_size > 1 else contextlib.nullcontext():
            weights = clone_weights(self.model)
        for name, parameter in self.reference.parameters.items():
            if name in self.reference.masters:
                state, expected = self.engine.full_state(name), self.reference.get_state(name)
                assert state["step"] == expected["step"], name
                for key in ("master", "exp_avg", "exp_avg_sq"):
                    assert_close(state[key], expected[key], f"{key} of {name}")
                # Both continue from identical weights: a master's last bit can change how the
                # 16-bit weight rounds.
                parameter.data.copy_(state["master"])
            assert_bitwise_equal(weights[name], parameter.detach())
