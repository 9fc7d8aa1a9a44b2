"""These tests run with `--device cuda`, or with `--device standin` and TRITON_INTERPRET=1."""

import threading

import pytest
import torch
from firesteel._gpu import driver, interpreter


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


# A Program may outlive its test, and must not be left with the address of a function that is gone.
_launchers = []


def spy(monkeypatch, owner, name):
    threads, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: threads.append(threading.current_thread()) or method(*args))
    return threads


@pytest.fixture
def launches(device, monkeypatch):
    """The thread of each launch of a generated kernel."""
    launch, threads = interpreter.LaunchKernel(driver.address_of(driver.open_library().cuLaunchKernel)), []
    counted = interpreter.LaunchKernel(lambda *args: threads.append(threading.current_thread()) or launch(*args))
    _launchers.append(counted)
    monkeypatch.setattr(driver, "address_of", lambda _, of=driver.address_of: of(counted))
    return threads


@pytest.fixture
def replays(device, monkeypatch):
    return spy(monkeypatch, torch.get_device_module(device).CUDAGraph, "replay")
