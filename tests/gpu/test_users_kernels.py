"""A user's own Triton kernels inside a compiled function."""

import firesteel
import pytest
import torch
import triton
import triton.language as tl
from firesteel._gpu.pointers import written_parameters
from on_device import assert_close, once_compiled, randn
from support import count


@triton.jit
def add_square(x, out, length, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < length)
    tl.store(out + at, tl.load(out + at, at < length) + value * value, at < length)


tuned = triton.autotune([triton.Config({"BLOCK": 16})], key=["length"])(add_square)


@pytest.fixture
def place(device):
    """The interpreter takes only the CPU's tensors."""
    return device if device.type == "cuda" else torch.device("cpu")


def test_between_generated_kernels(place):
    def fn(x, total):
        y, out, length = x.sin() + 1, torch.ones_like(x), x.numel()
        add_square[(triton.cdiv(length, 32),)](y, out, length, BLOCK=32)
        tuned[lambda meta: (triton.cdiv(length, meta["BLOCK"]),)](out, total, length)
        return out * 2 + total

    compiled = firesteel.compile(fn)
    for length in (40, 50, 70):
        x, (ours, eagers) = randn(place, length), torch.zeros(2, length, device=place)
        assert_close((once_compiled(compiled, x, ours), ours), (once_compiled(fn, x, eagers), eagers))
    assert count("kernels") > 0 and count("graph_breaks") == 0


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        out = torch.zeros_like(x)
        add_square[(1,)](x, out, x.numel(), BLOCK=16)
        return out

    @staticmethod
    def backward(context, gradient):
        return gradient * 2 * context.saved_tensors[0]


@torch.library.custom_op("firesteel_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    out = torch.zeros_like(x)
    add_square[(1,)](x, out, x.numel(), BLOCK=16)
    return out


def test_inside_an_autograd_function(place):
    x, compiled = randn(place, 9, grad=True), firesteel.compile(lambda x: Square.apply(x.cos()).sum())
    assert_close(once_compiled(lambda: torch.autograd.grad(compiled(x), x)), (-(2 * x).sin(),))
    assert count("kernels") > 0


def test_as_an_operator_in_one_graph(place):
    x = randn(place, 9)
    assert_close(once_compiled(firesteel.compile(lambda x: square(x + 1) * 2, fullgraph=True), x), (x + 1) ** 2 * 2)
    assert count("kernels") > 0


@triton.jit
def scale(x, out, length, factor, DTYPE: tl.constexpr, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target = out + at
    value = tl.load(x + at, at < length).to(DTYPE)
    tl.store(target, (value * factor).to(out.dtype.element_ty), at < length)


def test_one_graph_with_varying_sizes_and_numbers(place):
    def fn(x, factor):
        out = torch.empty_like(x)
        scale[lambda meta: (triton.cdiv(meta["length"], meta["BLOCK"]),)](x, out, x.numel(), factor, DTYPE=tl.float32)
        return out.sin() + x

    compiled = firesteel.compile(fn, fullgraph=True)
    for length, factor in (20, 0.5), (40, 1.5), (70, 2.5), (90, 3.5):
        x = randn(place, length)
        assert_close(once_compiled(compiled, x, factor), (x * factor).sin() + x)
    assert count("kernels") > 0 and count("opaque_calls") == 0 and count("captures") <= 2


def test_a_launch_whose_result_is_used_is_a_graph_break(place):
    def fn(x):
        launched = add_square[(1,)](x, out := torch.zeros_like(x), 9, BLOCK=16)
        return out + 1, type(launched)

    x = randn(place, 9)
    got, want = once_compiled(firesteel.compile(fn), x), fn(x)
    assert_close(got[0], want[0])
    assert got[1] is want[1] and count("graph_breaks") == 1


@triton.jit
def fill(pointers, value):
    tl.store(pointers, value)


@triton.jit
def writes_in_many_ways(source, by_helper, by_atomic, by_choice, by_loop, indices):
    fill(by_helper + tl.load(indices), 1.0)
    tl.atomic_add(by_atomic, tl.load(source))
    chosen = tl.where(tl.load(indices) > 0, by_choice, by_atomic)
    later = chosen
    for _ in range(2):
        tl.store(later, 2.0)
        later = by_loop


@triton.jit
def writes_through_a_table(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)


def test_the_arguments_that_a_kernel_writes():
    parameters = {"source", "by_helper", "by_atomic", "by_choice", "by_loop", "indices"}
    assert written_parameters(writes_in_many_ways) & parameters == parameters - {"source", "indices"}
    assert written_parameters(writes_through_a_table) is None


def test_a_view_as_the_address_of_more_elements(place):
    def fn(x):
        out = x * 0
        add_square[(1,)](x, out[1], 3, BLOCK=4)
        return out + 1

    x = randn(place, 6)
    assert_close(once_compiled(firesteel.compile(fn), x), fn(x))
