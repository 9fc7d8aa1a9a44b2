"""These tests run with `--device cuda`, or with `--device standin` and TRITON_INTERPRET=1."""

import threading

import pytest
import torch
from firesteel._gpu import cuda


@pytest.fixture(scope="session")
def device(request):
    if request.config.getoption("device") == "standin":
        import stand_in

        return stand_in.install()
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device")
    return torch.device("cuda", 0)


@pytest.fixture
def controls(device):
    """The stand-in's module, for tests that steer the device."""
    if device.type == "cuda":
        pytest.skip("only the stand-in can be steered")
    import stand_in

    before = dict(vars(stand_in.state))
    yield stand_in
    stand_in.may_compile.set()
    vars(stand_in.state).update(before)


def spy(monkeypatch, owner, name):
    threads, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: threads.append(threading.current_thread()) or method(*args))
    return threads


@pytest.fixture
def launches(device, monkeypatch):
    """The thread of each launch of a generated kernel."""
    return spy(monkeypatch, cuda.Kernel, "launch")


@pytest.fixture
def replays(device, monkeypatch):
    return spy(monkeypatch, torch.get_device_module(device).CUDAGraph, "replay")
