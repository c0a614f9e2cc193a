"""Saves and restores the global random number generators of torch, Python and NumPy."""

import random
import zlib
from typing import Any

import numpy as np
import torch


def get_rng_state(device: torch.device) -> dict[str, Any]:
    """Returns the state of the CPU generators, and that of `device` if it is a GPU."""
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Restores a result of get_rng_state(), which may be from another type of device."""
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def seed_from_rng_state(state: dict[str, Any], rank: int) -> None:
    """Seeds all generators from only `state` and `rank`, for a load with another world size."""
    torch_states = [state[key].numpy().tobytes() for key in ("torch", "cuda") if key in state]
    seed = zlib.crc32(b"".join(torch_states) + rank.to_bytes(4, "little"))
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
