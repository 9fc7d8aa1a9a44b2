"""Programs on an accelerator: waiting, mixed devices, generators, autocast and training."""

import copy
import subprocess
import sys
import threading

import firesteel
import pytest
import torch
import torch.nn.functional as F
from firesteel._gpu import generators
from on_device import assert_close, once_compiled, randn
from support import count, same_as_eager
from torch import nn


def test_aten_stands_in_until_the_kernels_are_ready(device, controls, launches):
    def fn(x):
        return F.dropout(x.sin() * x, 0.3).sum()

    def step(fn):
        torch.manual_seed(1)
        return torch.autograd.grad(fn(x), x)

    x, compiled = randn(device, 9, grad=True), firesteel.compile(fn)
    for expected_launches in (0, 2):
        controls.may_compile.clear()
        for _ in range(3 if not expected_launches else 1):
            assert_close(step(compiled), step(fn))
        assert len(launches) == expected_launches and not firesteel.wait_for_kernels(timeout=0.01)
        controls.may_compile.set()
        assert firesteel.wait_for_kernels()
    assert_close(step(compiled), step(fn))
    assert len(launches) > 4


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "native"])
def test_tensors_and_numbers_of_the_cpu_beside_the_device(backend, device):
    def fn(x, scale, host, gain):
        host = host.cos() + 1
        y = (x * scale + gain).tanh() + torch.ones(5, device=x.device) + host.to(x.device)
        y[0] = 2.0
        z = torch.addmm(y, x[:, :1], y[:1], alpha=gain) / (1 + y.abs().sum().item()) ** 0.5
        return z + torch.arange(5, device=x.device), y.cpu() * host, torch.zeros(2), scale * 2, y[[2, 0]]

    compiled = firesteel.compile(fn, backend=backend)
    for gain in (0.5, 0.75, 1.25):
        args = randn(device, 3, 5), torch.randn(()), torch.randn(5), gain
        assert_close(once_compiled(compiled, *args), fn(*args))
    assert count("compiled_runs") > 3


def test_one_function_serves_the_cpu_and_the_device(device, launches):
    compiled, x = firesteel.compile(lambda x: x.exp() + 1), torch.randn(7)
    for given in (x, x.to(device), x):
        assert_close(once_compiled(compiled, given), given.exp() + 1)
    assert launches and count("captures") == 2


def test_a_device_with_no_index_is_guarded(device, monkeypatch):
    compiled = firesteel.compile(lambda: torch.ones(3, device=device.type) * 2)
    once_compiled(compiled)
    monkeypatch.setattr(torch._C, "_accelerator_getDeviceIndex", lambda: 1)
    compiled()
    assert count("captures") == 2


def test_draws_are_eagers_and_are_wound_back(device, launches):
    def fn(x, ids):
        return F.dropout(x, 0.5) + torch.rand_like(x) * 2, torch.rand(3)[ids]

    def observe(fn, ids):
        torch.manual_seed(3)
        try:
            result = fn(x, ids)
        except IndexError:
            result = None
        return result, torch.rand(2), torch.rand(2, device=device)

    x, good, bad, compiled = randn(device, 40), torch.tensor([2]), torch.tensor([3]), firesteel.compile(fn)
    assert_close(once_compiled(observe, compiled, good), observe(fn, good))
    assert_close(observe(compiled, bad), observe(fn, bad))
    assert launches


def test_a_generator_is_not_wound_back_beside_another_thread(device, monkeypatch):
    def fn(x, ids):
        return (F.dropout(x, 0.5) + torch.rand_like(x)).sin(), torch.zeros(3)[ids]

    def observe(fn, ids):
        torch.manual_seed(3)
        try:
            (first,) = torch.autograd.grad(fn(x, ids)[0].sum(), x, create_graph=True)
        except IndexError:
            first = x
        return torch.autograd.grad(first.sum(), x), torch.rand(2, device=device)

    x, compiled, is_done = randn(device, 40).requires_grad_(), firesteel.compile(fn), threading.Event()
    bystander = threading.Thread(target=is_done.wait)
    bystander.start()
    monkeypatch.setattr(generators, "set_state", lambda state: pytest.fail("the generator is wound back"))
    try:
        for index in 2, 2, 2, 3, 2:
            assert_close(observe(compiled, torch.tensor([index])), observe(fn, torch.tensor([index])))
            firesteel.wait_for_kernels()
    finally:
        is_done.set()
        bystander.join()


def test_autocast_inside_and_around(device, launches):
    def inside(x):
        with torch.autocast(device.type, torch.bfloat16):
            low = (x @ x).relu()
        with torch.autocast(device.type, enabled=False):
            full = x @ x + 1
        return low, full, (x @ x) * 2

    x, compiled = randn(device, 8, 8), firesteel.compile(inside, fullgraph=True)
    assert_close(once_compiled(compiled, x), inside(x), tolerance=1e-2)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(device.type, dtype):
            assert_close(once_compiled(compiled, x), inside(x), tolerance=1e-2)
    assert launches and count("opaque_calls") == 0


def test_views_that_are_not_aligned_are_read_and_written(device, launches):
    def fn(x, y):
        x.mul_(y)
        return x + y

    def observe(fn, start):
        memory = original.clone()
        return fn(memory[start : start + 32 : 2], memory[40 + start : 56 + start]), memory

    original, compiled = randn(device, 64), firesteel.compile(fn)
    for start in (0, 1, 3):
        assert_close(once_compiled(observe, compiled, start), observe(fn, start))
    assert launches


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_whole_training_steps(mode, foreach, device, launches):
    def train(net, compile):
        optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2, foreach=foreach)

        @compile
        def step():
            optimizer.zero_grad()
            loss = F.cross_entropy(net(ids), ids)
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(1)
        return once_compiled(step, calls=7), list(net.parameters())

    net = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.2), nn.LayerNorm(8, bias=False), nn.Linear(8, 9, bias=False))
    net, ids = net.to(device), torch.randint(9, (12,)).to(device)
    want = train(copy.deepcopy(net), lambda step: step)
    assert_close(train(net, firesteel.compile(mode=mode)), want, tolerance=1e-3)
    assert launches and count("opaque_calls") == 0


def test_compiled_autograd(device, launches):
    def step():
        return torch.autograd.grad((x @ x).tanh().sum(), x)

    x = randn(device, 4, 4, grad=True)
    with firesteel.compiled_autograd.enable():
        got = once_compiled(step)
    assert_close(got, step())
    assert launches


def test_racing_kernels_are_not_run_when_determinism_is_asked_for(device, launches):
    compiled, ids = firesteel.compile(lambda x, ids: x.index_add(0, ids, x)), torch.tensor([1, 1, 0]).to(device)
    want = once_compiled(compiled, x := randn(device, 3), ids)
    launches.clear()
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(compiled(x, ids), want)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not launches


def test_deterministic_mode_waits_for_the_kernels(device, controls, launches):
    compiled, x = firesteel.compile(lambda x: x.sin().sum()), randn(device, 9)
    controls.may_compile.clear()
    torch.use_deterministic_algorithms(True)
    try:
        compiled(x)
        (timer := threading.Timer(0.3, controls.may_compile.set)).start()
        compiled(x)
        timer.join()
    finally:
        torch.use_deterministic_algorithms(False)
    assert launches


def test_a_forked_worker_compiles_its_work_on_the_cpu(device, controls):
    once_compiled(firesteel.compile(torch.sin), randn(device, 3))
    controls.state.is_forked = True
    before = count("compiled_runs"), count("kernels")
    same_as_eager(lambda x, ids: (F.dropout(x, 0.5) + 1)[ids], torch.randn(9), torch.tensor([2]))
    assert count("compiled_runs") > before[0] and count("kernels") > before[1]


def test_kernels_start_on_the_current_stream(device, launches):
    api, compiled, x = torch.get_device_module(device), firesteel.compile(lambda x: x.sin() * 2), randn(device, 9)
    once_compiled(compiled, x)
    launches.clear(), api.synchronize()
    with api.stream(api.Stream()):
        assert_close(compiled(x), x.sin() * 2)
    assert launches


def test_pythons_errors_are_not_made_assertions(device):
    compiled = firesteel.compile(lambda x: x * (1 / x.sum().item()))
    once_compiled(compiled, torch.ones(2, device=device))
    with pytest.raises(ZeroDivisionError):
        compiled(torch.zeros(2, device=device))


def test_a_write_is_not_repeated_when_memory_runs_out_after_it(device, controls):
    def fn(x, y):
        x.add_(1)
        return (y @ y).sum(0) + x[:, None, None]

    compiled, x, y = firesteel.compile(fn), torch.zeros(9, device=device), randn(device, 4, 4)
    once_compiled(compiled, x, y)
    controls.state.largest_allocation = 20
    with pytest.raises(torch.OutOfMemoryError):
        compiled(x, y)
    assert x.tolist() == [5] * 9


def test_a_users_kernel_for_a_builtin_is_honoured(device):
    compiled, x = firesteel.compile(lambda x: x.sinh() + 1), randn(device, 3)
    once_compiled(compiled, x)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: x * 3, torch._C._dispatch_key_for_device(device.type))
        assert_close(once_compiled(compiled, x), x * 3 + 1)


BAD_INDEX = """
import torch, firesteel
f, x = firesteel.compile(lambda x, i: x[i] + 1), torch.ones(4, device="cuda")
for index in (0, 1, 2, 4):
    print(f(x, torch.tensor([index], device="cuda")).item(), flush=True)
    firesteel.wait_for_kernels()
"""


def test_a_bad_index_is_a_device_side_assertion(device):
    if device.type != "cuda":
        pytest.skip("it needs a real device to fail")
    done = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True)
    assert done.stdout.split()[:3] == ["2.0"] * 3 and "device-side assert triggered" in done.stderr
