"""The backends that come with PyTorch."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .backend import BackendContext, BenchmarkBackend
from .models import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY


class _ClippedAdamW(torch.optim.AdamW):
    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def clip_and_step(self) -> torch.Tensor:
        gradients = [p.grad for p in self.param_groups[0]["params"]]
        local = [g.to_local() if isinstance(g, DTensor) else g for g in gradients]
        squares = torch.nn.utils.get_total_norm(local, foreach=True).square()
        if isinstance(gradients[0], DTensor) and dist.get_world_size() > 1:
            dist.all_reduce(squares)
        norm = squares.sqrt()
        # The fused kernel divides by this as it reads, which saves clipping a pass of its own.
        self.grad_scale = (norm / MAX_GRAD_NORM).clamp(min=1)
        self.step()
        return norm


class Compute(BenchmarkBackend):
    """Forward and backward with no optimizer and no communication: a lower bound for any engine."""

    def __init__(self, model: Any, context: BackendContext) -> None:
        self._model = model.to(context.device)

    def run_micro_batch(
        self, tokens: torch.Tensor, index: int, micro_batch_count: int
    ) -> torch.Tensor:
        loss: torch.Tensor = self._model(tokens, labels=tokens).loss
        (loss / micro_batch_count).backward()
        return loss

    def step(self) -> torch.Tensor | None:
        self._model.zero_grad()
        return None


class MasterWeights(Compute):
    """A bf16 model with an fp32 copy for the optimizer. On several ranks DDP wraps it."""

    # DDP rebuilds its buckets in the second iteration.
    warm_up_step_count = 2

    def __init__(self, model: Any, context: BackendContext) -> None:
        super().__init__(model, context)
        self._weights = _get_trainable_parameters(model)
        self._masters = [weight.detach().float() for weight in self._weights]
        self._gradients = [torch.zeros_like(master) for master in self._masters]
        for master, gradient in zip(self._masters, self._gradients, strict=True):
            master.grad = gradient
        self._optimizer = _ClippedAdamW(self._masters)
        if dist.get_world_size() > 1:
            self._model = _wrap_in_ddp(model)

    @torch.no_grad()
    def step(self) -> torch.Tensor:
        torch._foreach_copy_(self._gradients, [weight.grad for weight in self._weights])
        norm = self._optimizer.clip_and_step()
        torch._foreach_copy_(self._weights, self._masters)
        for weight in self._weights:
            weight.grad = None
        return norm


class AutocastDdp(Compute):
    """DDP over fp32 weights under autocast, sending bf16 gradients."""

    warm_up_step_count = 2

    def __init__(self, model: Any, context: BackendContext) -> None:
        self._model = _wrap_in_ddp(model.to(context.device, torch.float32))
        self._model.register_comm_hook(None, bf16_compress_hook)
        self._optimizer = _ClippedAdamW(model.parameters())

    def run_micro_batch(
        self, tokens: torch.Tensor, index: int, micro_batch_count: int
    ) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss: torch.Tensor = self._model(tokens, labels=tokens).loss
        (loss / micro_batch_count).backward()
        return loss

    def step(self) -> torch.Tensor:
        norm = self._optimizer.clip_and_step()
        self._optimizer.zero_grad()
        return norm


def _get_trainable_parameters(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _wrap_in_ddp(model: Any) -> Any:
    return DistributedDataParallel(model, forward_sync_buffers=False, gradient_as_bucket_view=True)


class Fsdp2(Compute):
    def __init__(
        self, model: Any, context: BackendContext, *, reshard: bool, offload: bool = False
    ) -> None:
        offload_policy = fsdp.CPUOffloadPolicy(pin_memory=context.device.type == "cuda")
        options: dict[str, Any] = {
            "mesh": init_device_mesh(context.device.type, (dist.get_world_size(),)),
            "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.bfloat16),
            "offload_policy": offload_policy if offload else fsdp.OffloadPolicy(),
        }
        self._model, self._reshard = model, reshard
        for parameter in _get_trainable_parameters(model):
            parameter.data = parameter.data.float()
        for module in list(model.modules()):
            if type(module).__name__ in model._no_split_modules:
                fsdp.fully_shard(module, reshard_after_forward=reshard, **options)
        fsdp.fully_shard(model, reshard_after_forward=False, **options)
        self._optimizer = _ClippedAdamW(_get_trainable_parameters(model))

    def run_micro_batch(
        self, tokens: torch.Tensor, index: int, micro_batch_count: int
    ) -> torch.Tensor:
        # Gradients stay on the device until the last micro-batch. Without `reshard`, so do weights.
        is_last = index == micro_batch_count - 1
        self._model.set_requires_gradient_sync(is_last)
        self._model.set_reshard_after_backward(is_last or self._reshard)
        return super().run_micro_batch(tokens, index, micro_batch_count)

    def step(self) -> torch.Tensor:
        norm = self._optimizer.clip_and_step()
        self._optimizer.zero_grad()
        return norm

    def save(self, directory: Path) -> None:
        writer = dcp.FileSystemWriter(directory, thread_count=torch.get_num_threads())
        dcp.save(self._get_state(), storage_writer=writer)

    def load(self, directory: Path) -> None:
        state = self._get_state()
        dcp.load(state, checkpoint_id=directory)
        set_state_dict(
            self._model,
            self._optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def _get_state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        return {"model": model, "optimizer": optimizer}
