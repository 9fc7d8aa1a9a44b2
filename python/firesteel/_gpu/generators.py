"""Saves and restores the state of the accelerators' default random number generators."""

from typing import Any

import torch

State = dict[torch.device, torch.Tensor]


def get_state(accelerators: list[torch.device]) -> State:
    modules = {device: torch.get_device_module(device) for device in accelerators}
    return {device: api.get_rng_state(device) for device, api in modules.items() if _has_generator(api)}


def _has_generator(api: Any) -> bool:
    """A forked worker cannot use the device that its parent has used, so it draws nothing there."""
    return hasattr(api, "get_rng_state") and not getattr(api, "_is_in_bad_fork", bool)()


def set_state(state: State) -> None:
    for device, tensor in state.items():
        torch.get_device_module(device).set_rng_state(tensor, device)
