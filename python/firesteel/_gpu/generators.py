"""The state of the default generators, on the CPU and on accelerators."""

import torch

State = dict[torch.device, torch.Tensor]


def get_state(accelerators: list[torch.device]) -> State:
    state = {torch.device("cpu"): torch.get_rng_state()}
    for device in accelerators:
        if hasattr(module := torch.get_device_module(device), "get_rng_state"):
            state[device] = module.get_rng_state(device)
    return state


def set_state(state: State | torch.Tensor) -> None:
    """A lone tensor is the CPU's state, from before any accelerator was seen."""
    for device, tensor in state.items() if isinstance(state, dict) else [(torch.device("cpu"), state)]:
        if device.type == "cpu":
            torch.set_rng_state(tensor)
        else:
            torch.get_device_module(device).set_rng_state(tensor, device)
