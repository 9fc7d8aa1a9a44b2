"""An operator that is one Python function of other operators gets what the dispatcher would give it."""

import pytest
import torch
from support import count, same_as_eager

library = torch.library.Library("composites", "DEF")


def define(name, schema, kernel):
    library.define(name + schema)
    library.impl(name, kernel, "CompositeImplicitAutograd")
    return getattr(torch.ops.composites, name)


scale = define("scale", "(Tensor x, float k=2.0, int b=1) -> Tensor", lambda x, factor=5.0, bias=7: x * factor + bias)
total = define("total", "(Tensor x, int[2] sizes) -> Tensor", lambda x, sizes: x * sum(sizes))
pair = define("pair", "(Tensor x, *, float[]? k=None) -> (Tensor, Tensor)", lambda x, k=(): [x + 1, torch.tensor(k)])
absent = define("absent", "(Tensor(a!) x) -> Tensor", lambda x: [x.add_(1), None][1])

INLINED = {
    "a default": lambda x: scale(x, 2.0),
    "a gap": lambda x: scale(x, b=3),
    "an int for a float": lambda x: scale(x.long(), 3),
    "no result": lambda x: (absent(y := x * 2), y),
    "lists": lambda x: pair(x, k=[1, 2]),
}
OTHERS = {
    "a tensor for a float": lambda x: torch.autograd.grad(scale(x, x[0]).sum(), x),
    "an int for a list": lambda x: total(x, 3),
    "an unknown keyword": lambda x: scale(x, kk=3.0),
    "too many": lambda x: scale(x, 1.0, 2, 3),
    "a float for an int": lambda x: scale(x, 1.0, 2.5),
}


@pytest.mark.parametrize("name", INLINED | OTHERS)
def test_arguments_and_results(name):
    def f(x):
        y = x.sin()
        try:
            return y, (INLINED | OTHERS)[name](x)
        except RuntimeError:
            return y, None

    same_as_eager(f, torch.randn(4, requires_grad=True), fullgraph=name in INLINED)
    assert name in OTHERS or count("opaque_calls") == 0
