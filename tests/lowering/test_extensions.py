"""Tensor subclasses and users' kernels, with compiled code around them."""

import firesteel
import pytest
import torch
from support import aten_ops, count, raw_copy, run_script, warm
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class Pair(torch.Tensor):
    """Two tensors of one layout, to which every operator is applied in turn."""

    @staticmethod
    def __new__(cls, left, right):
        return torch.Tensor._make_wrapper_subclass(cls, left.shape, left.stride(), left.storage_offset())

    def __init__(self, left, right):
        self.left, self.right = left, right

    def __repr__(self):
        return "Pair"

    def __tensor_flatten__(self):
        return ["left", "right"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, sizes, strides):
        return Pair(inner["left"], inner["right"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        def side(name):
            return operator(*tree_map_only(Pair, lambda pair: getattr(pair, name), args), **(kwargs or {}))

        return return_and_correct_aliasing(operator, args, kwargs or {}, Pair(side("left"), side("right")))


class Quantised(torch.Tensor):
    """Bytes that stand for `codes * step`."""

    @staticmethod
    def __new__(cls, codes, step):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, step):
        self.codes, self.step = codes, step

    def __repr__(self):
        return "Quantised"

    def __tensor_flatten__(self):
        return ["codes"], self.step

    @staticmethod
    def __tensor_unflatten__(inner, step, sizes, strides):
        return Quantised(inner["codes"], step)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return Quantised(args[0].codes, args[0].step)
        return operator(*tree_map_only(Quantised, lambda it: it.codes * it.step, args), **(kwargs or {}))


def pair(size=4):
    return Pair(torch.randn(size), torch.randn(size))


def halves(*pairs):
    return [(pair.left, pair.right) for pair in pairs]


def test_a_wrapper_is_traced_through_with_its_writes_and_gradients():
    def fn(x, w, total):
        y = (x * w).sin()
        total.add_(y.detach())
        return y

    def experiment(fn, write):
        torch.manual_seed(0)
        w, total = pair().requires_grad_(), pair()
        for _ in range(4):
            with torch.set_grad_enabled(not write):
                y = fn(pair(), w, total if write else torch.zeros(()).expand(4) * pair())
            if not write:
                y.backward(pair())
        return halves(y, total, w if write else w.grad), total._version > 0

    compiled = firesteel.compile(fn)
    torch.testing.assert_close(experiment(compiled, True), experiment(fn, True))
    assert count("kernels") > 0 and count("opaque_calls") == 0
    torch.testing.assert_close(experiment(compiled, False), experiment(fn, False))


@pytest.mark.parametrize("tangent", [pair, lambda: torch.randn(4)])
def test_the_gradient_of_a_wrapper_may_arrive_as_a_plain_tensor(tangent):
    def fn(x):
        return (x * x).sin()

    compiled, x, seed = firesteel.compile(fn), pair().requires_grad_(), tangent()
    got, want = (torch.autograd.grad(warm(callee, x), x, seed)[0] for callee in (compiled, fn))
    torch.testing.assert_close(halves(got), halves(want))
    assert count("opaque_calls") == 0


def test_a_wrappers_context_and_sizes_are_checked():
    def fn(x, w):
        return (x @ w).relu()

    compiled = firesteel.compile(fn)
    for step, columns in [(0.5, 3)] * 3 + [(0.25, 3), (0.25, 5), (0.5, 3)]:
        x, w = torch.randn(2, 4, requires_grad=True), Quantised(torch.randint(-9, 9, (4, columns)).char(), step)
        got, want = ((y, torch.autograd.grad(y.sum(), x)) for y in (compiled(x, w), fn(x, w)))
        torch.testing.assert_close(got, want)
    assert not aten_ops(compiled, x, w) & {"mul", "relu"}


def test_a_kernel_that_is_replaced_later_is_honoured():
    compiled, x = firesteel.compile(lambda x: x.exp().sinh().cos()), torch.randn(5)
    torch.testing.assert_close(warm(compiled, x), x.exp().sinh().cos())
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: x + 5, "CPU")
        torch.testing.assert_close(warm(compiled, x), (x.exp() + 5).cos())
        assert not aten_ops(compiled, x) & {"exp", "cos"}
    torch.testing.assert_close(compiled(x), x.exp().sinh().cos())
    assert "sinh" not in aten_ops(compiled, x)


def test_one_replaced_kernel_may_give_way_to_another():
    compiled, x = firesteel.compile(lambda x: x.cosh().sinh()), torch.randn(5)
    for name, want in ("sinh", x.cosh() + 5), ("cosh", (x + 5).sinh()):
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(name, lambda x: x + 5, "CPU")
            torch.testing.assert_close(warm(compiled, x), want)


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU"])
def test_a_replaced_kernel_is_honoured_in_the_backward(key):
    compiled, x = firesteel.compile(lambda x: (x.sin() * 2).sum()), torch.randn(5, requires_grad=True)
    warm(compiled, x).backward()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cos", lambda x: torch.full_like(x, 3), key)
        torch.testing.assert_close(torch.autograd.grad(warm(compiled, x), x)[0], torch.full_like(x, 6))


def test_autograd_override_of_a_builtin_that_touches_raw_memory():
    class Atan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return raw_copy(x) * 0.25

        @staticmethod
        def backward(ctx, grad):
            return raw_copy(grad) * 7

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("atan", Atan.apply, "AutogradCPU")
        compiled = firesteel.compile(lambda x: torch.atan(x.sin()).exp())
        for _ in range(4):
            x = torch.randn(10, requires_grad=True)
            y = compiled(x)
            torch.testing.assert_close(y, (x.sin() * 0.25).exp())
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y * 7 * x.cos())
        assert not aten_ops(compiled, x) & {"sin", "exp"}


def test_backend_override_of_a_builtin_is_not_fused_away():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: raw_copy(x) + 5, "CPU")
        x = torch.randn(10)
        torch.testing.assert_close(warm(firesteel.compile(lambda x: x.sinh().cos()), x), (x + 5).cos())
    assert count("compiled_runs") > 0


def test_wrapper_subclass_trains_with_backward_inside():
    def step(x, w):
        (x * w).sin().sum().backward()

    def train(step):
        torch.manual_seed(2)
        w = TwoTensor(torch.randn(4), torch.randn(4)).requires_grad_()
        for _ in range(4):
            step(TwoTensor(torch.randn(4), torch.randn(4)), w)
        assert type(w.grad) is TwoTensor
        return w.grad.a, w.grad.b

    torch.testing.assert_close(train(firesteel.compile(step)), train(step))
    assert count("kernels") > 0


def test_a_kernel_that_native_code_replaces_is_called(tmp_path):
    run_script(
        tmp_path,
        """
import ctypes, pathlib, sys, torch, firesteel

name = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so").format
folder = pathlib.Path(torch.__file__).parent / "lib"
shim, library = ctypes.CDLL(str(folder / name("torch_cpu"))), ctypes.c_void_p()
# A kernel that leaves its stack as it is returns its argument.
identity = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64)(lambda *stack: None)

def f(x):
    return (x + 1).erfc() * 2

x, early = torch.ones(3), firesteel.compile(f)
for _ in range(3):
    early(x)
shim.aoti_torch_library_init_impl(b"aten", b"CPU", b"extension.cpp", 1, ctypes.byref(library))
shim.aoti_torch_library_impl(library, b"erfc", identity)
torch.ops.load_library(str(folder / name("c10")))
late = firesteel.compile(lambda x: f(x))
assert all(fn(x).tolist() == [4, 4, 4] for fn in [f, early, early, late, late, late])
assert firesteel.counters()["fallbacks"] == 0
""",
    )
