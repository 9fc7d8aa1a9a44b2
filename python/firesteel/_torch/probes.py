"""Probes: small experiments that tell the compiler how this build of PyTorch works inside."""

import threading
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class SampleTensor:
    """A tensor and the known values of its fields, from which the Rust code finds their offsets in memory."""

    tensor: Tensor
    address: int
    storage: int
    version: int
    keys: int
    inference_keys: int
    aliases: tuple[Tensor, Tensor]
    """Only the first shares the tensor's version counter."""


def sample_tensor() -> SampleTensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        tensor = torch.zeros(2, device="cpu").add_(1).add_(1).add_(1)
        with torch.inference_mode():
            inference_keys = torch._C._dispatch_keys(torch.zeros(2, device="cpu")).raw_repr()
        keys = torch._C._dispatch_keys(tensor).raw_repr()
        storage, aliases = tensor.untyped_storage()._cdata, (tensor.detach(), tensor.data)
        return SampleTensor(tensor, tensor._cdata, storage, tensor._version, keys, inference_keys, aliases)


def default_dispatch_keys() -> list[int]:
    """The dispatch keys that a new thread includes, and those that it excludes."""
    getters = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    keys: list[int] = []
    thread = threading.Thread(target=lambda: keys.extend(get().raw_repr() for get in getters))
    thread.start()
    thread.join()
    return keys


def sample_bernoulli(count: int, chance: float) -> tuple[torch.Generator, torch.Generator, list[float]]:
    """A generator before some Bernoulli draws, one after them, and ATen's draws, to compare with Firesteel's own."""
    before, after = (torch.Generator().manual_seed(1) for _ in range(2))
    for generator in before, after:
        torch.empty(3, dtype=torch.float32, device="cpu").uniform_(generator=generator)
    drawn = torch.empty(count, dtype=torch.float32, device="cpu").bernoulli_(chance, generator=after)
    return before, after, drawn.tolist()
