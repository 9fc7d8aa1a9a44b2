"""Each kernel is compared with ATen at its first launch."""

import re

import firesteel
import pytest
import torch
import torch.nn.functional as F
from firesteel._gpu import cuda, proof
from on_device import assert_close, once_compiled, randn
from support import count, logged

pytestmark = pytest.mark.filterwarnings("ignore:Firesteel met an internal error")


@pytest.fixture(autouse=True)
def free_memory(device, request):
    if device.type != "cuda":
        request.getfixturevalue("controls").state.free_bytes = 1 << 36


@pytest.fixture
def miscompile(device, monkeypatch):
    """Has a word replaced in the source of each kernel, and expects one fallback with a cause that matches."""
    compile_kernel, patterns = cuda.compile_kernel, []

    def replace(old, new, cause):
        changed = lambda name, source, *rest: compile_kernel(name, source.replace(old, new), *rest)  # noqa: E731
        monkeypatch.setattr(cuda, "compile_kernel", changed)
        patterns.append(cause)

    with logged("dispatch") as messages:
        yield replace
    assert count("fallbacks") == 1 and re.search(patterns[0], "\n".join(messages))
    firesteel.reset()


def each_call(compiled, fn, observe):
    for _ in range(6):
        assert_close(observe(compiled), observe(fn))
        assert firesteel.wait_for_kernels(timeout=300)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_wrong_kernel_is_named_and_never_seen(mode, device, miscompile, launches):
    def fn(x, total):
        total.add_(x.sin())
        return (total * x).sum(1)

    miscompile("libdevice.sin", "libdevice.cos", r"the kernel fused_\w*sin\w* gives \S+ where ATen gives")
    x = randn(device, 5, 40)
    each_call(firesteel.compile(fn, mode=mode), fn, lambda fn: (fn(x, total := torch.ones_like(x)), total))
    assert len(launches) == 1


def test_a_wrong_kernel_of_a_backward(device, miscompile):
    def fn(x):
        return x.sin().sum()

    miscompile("libdevice.cos", "libdevice.tanh", "fused_cos")
    x = randn(device, 33, grad=True)
    each_call(firesteel.compile(fn), fn, lambda fn: torch.autograd.grad(fn(x), x))


@pytest.mark.parametrize(
    ("old", "new", "fn"),
    [
        ("libdevice.tanh", "libdevice.sin", lambda x: x.tanh().masked_fill(x < 0, -1e9)),
        ("libdevice.exp(", "libdevice.expm1(", lambda x: (x * 8).exp()),
    ],
    ids=["masked", "wide range"],
)
def test_large_elements_hide_no_wrong_ones(old, new, fn, device, miscompile):
    miscompile(old, new, "where ATen gives")
    x = randn(device, 8, 64)
    each_call(firesteel.compile(fn), fn, lambda fn: fn(x))


def test_a_sum_that_misses_its_last_element(device, miscompile):
    miscompile("< 300)", "< 299)", "fused_sum")
    x = randn(device, 7, 300).bfloat16()
    each_call(firesteel.compile(lambda x: x.sum(1)), lambda x: x.sum(1), lambda fn: fn(x))


def test_one_wrong_member_of_a_batch(device, miscompile):
    def fn(tensors):
        torch._foreach_mul_(tensors, 3)

    def observe(fn):
        fn(tensors := [torch.ones(length, device=device) for length in (16, 48, 2000)])
        return tensors

    miscompile("tl.full([], 48,", "tl.full([], 32,", "fused_mul_batch gives 1.0 where ATen gives 3.0")
    each_call(firesteel.compile(fn), fn, observe)


def test_a_wrong_store_of_one_row_of_a_cache(device, miscompile):
    def fn(cache, ids, row):
        cache[ids] = row.sin()

    def observe(fn):
        fn(cache := torch.zeros(500, 8, device=device), ids, row)
        return cache

    miscompile("libdevice.sin", "libdevice.cos", "fused_\\w*sin")
    ids, row = torch.tensor([77]).to(device), randn(device, 1, 8)
    each_call(firesteel.compile(fn), fn, observe)


def test_results_that_are_only_rounding_are_no_fault(device, launches):
    def fn(x, ids):
        noise = (x - x.mean(1, keepdim=True)).sum(1)
        spread = torch.zeros(2, device=x.device).index_add(0, ids, x[0] - x[0].mean())
        return noise / (noise.abs() + 1e-12), noise > 0, spread.sign(), F.softmax(x * 0, 1).argmax(1)

    once_compiled(firesteel.compile(fn), randn(device, 50, 1500) * 100, torch.zeros(1500, device=device).long())
    assert launches


def test_without_room_on_the_device_it_is_done_on_the_cpu(device, miscompile, monkeypatch):
    def fn(x):
        return x.exp().sum(0), x.exp()

    places, expect = [], proof._expect
    monkeypatch.setattr(proof, "_expect", lambda *args: places.append(args[-1]) or expect(*args))
    monkeypatch.setitem(proof.WORKING_BYTES, False, 1 << 50)
    monkeypatch.setitem(proof.WORKING_BYTES, True, 1 << 14)
    miscompile("libdevice.exp", "libdevice.expm1", "fused_exp")
    x = randn(device, 40, 30)
    each_call(firesteel.compile(fn), fn, lambda fn: fn(x))
    assert set(places) == {torch.device("cpu")}


def test_it_is_done_once(device, launches, monkeypatch):
    compiled, x = firesteel.compile(lambda x: x.cos() + 1), randn(device, 9)
    once_compiled(compiled, x)
    monkeypatch.setattr(cuda, "Proof", None)
    launches.clear()
    assert_close(compiled(x), x.cos() + 1)
    assert launches
