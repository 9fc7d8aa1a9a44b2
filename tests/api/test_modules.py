"""Compiled modules and functions as objects: copied, pickled, loaded and derived from."""

import copy
import inspect
import io
import pickle
from unittest import mock

import firesteel
import pytest
import torch
from support import SAMPLES, count, run_script, warm
from torch import nn
from torch.nn.utils import prune


class Scaler(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(factor))

    @classmethod
    def from_factor(cls, factor):
        return cls(factor)

    def forward(self, x):
        return x * self.factor

    @firesteel.compile
    def twice(self, x):
        return x * self.factor * 2


def triple(x):
    return x * 3


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


X = torch.ones(2)
DUPLICATES = pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])


def test_a_pickled_module_of_the_first_release_opens_compiled():
    model, x, want = torch.load(SAMPLES / "compiled_module_v1.pt", weights_only=False)
    torch.testing.assert_close(warm(model, x), want)
    assert count("compiled_runs") == 2


def test_a_class_method_makes_a_module_with_its_own_weights():
    compiled = firesteel.compile(Scaler())
    warm(compiled, X)
    assert compiled.from_factor(5.0)(X).tolist() == [5, 5]
    assert compiled(X).tolist() == [2, 2] and count("compiled_runs") == 3


def test_a_replica_computes_with_its_own_weights():
    compiled = firesteel.compile(Scaler())
    warm(compiled, X)
    replica = compiled._replicate_for_data_parallel()
    replica.factor = torch.tensor(7.0)
    assert replica(X).tolist() == [7, 7]


def test_a_class_derived_from_that_of_a_compiled_module_is_plain():
    class Derived(type(firesteel.compile(Scaler()))):
        pass

    assert Derived.__mro__[1] is Scaler and Derived(3.0)(X).tolist() == [3, 3]


@DUPLICATES
def test_a_copy_of_a_compiled_function_is_compiled(duplicate):
    assert warm(duplicate(firesteel.compile(triple, fullgraph=True)), X).tolist() == [3, 3]
    assert count("compiled_runs") == 2


@DUPLICATES
@pytest.mark.parametrize("compiled_method", [lambda it: it.twice, lambda it: firesteel.compile(it.forward)])
def test_a_copy_of_a_compiled_method_uses_the_copys_weights(duplicate, compiled_method):
    model = Scaler()
    other, method = duplicate((model, compiled_method(model)))
    nn.init.zeros_(other.factor)
    assert warm(method, X).tolist() == [0, 0] and count("compiled_runs") == 2
    assert compiled_method(model)(X).all()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("prefix", ["", "0."])
def test_a_checkpoint_of_torch_compile_loads(strict, prefix):
    compiled = firesteel.compile(Scaler())
    checkpoint = {f"{prefix}_orig_mod.factor": torch.tensor(4.0)}
    report = (nn.Sequential(compiled) if prefix else compiled).load_state_dict(checkpoint, strict=strict)
    assert warm(compiled, X).tolist() == [4, 4]
    assert not report.missing_keys and not report.unexpected_keys and "_orig_mod." in next(iter(checkpoint))


def test_a_hook_on_a_compiled_module_survives_saving():
    compiled, file = firesteel.compile(Scaler()), io.BytesIO()
    compiled.register_forward_hook(negate_output)
    torch.save(compiled, file)
    file.seek(0)
    assert warm(torch.load(file, weights_only=False), X).tolist() == [-2, -2]


def negate_output(module, args, output):
    return -output


def test_uncompiled_control_flow_runs_after_install(tmp_path):
    run_script(
        tmp_path,
        """
import torch, firesteel
from torch._higher_order_ops import map as map_rows, scan, while_loop
from torch.nn.attention.flex_attention import flex_attention

x, module = torch.ones(3, 2), torch.compile(torch.nn.ReLU())
assert torch.cond(x.sum() > 0, firesteel.compile(lambda x: x + 1), lambda x: x - 1, (x,)).sum() == 12
assert torch.cond(x.sum() > 0, lambda x: module(x), lambda x: x - 1, (x,)).sum() == 6
assert while_loop(lambda n: n < 3, lambda n: (n + 1,), (torch.tensor(0),))[0] == 3
assert scan(lambda total, row: (total + row, row.clone()), torch.zeros(2), x)[0].sum() == 6
assert map_rows(lambda row: row * 2, x).sum() == 12
assert flex_attention(*[torch.ones(1, 1, 4, 16)] * 3).mean() == 1
""",
        launcher=["-m", "firesteel", "run"],
    )


def test_a_hook_on_a_compiled_module_can_be_found_and_removed():
    class EveryOther(prune.BasePruningMethod):
        def compute_mask(self, tensor, default_mask):
            return default_mask * (torch.arange(tensor.numel()) % 2).view_as(tensor)

    compiled = firesteel.compile(nn.Linear(2, 2, bias=False))
    EveryOther.apply(compiled, "weight")
    compiled.register_forward_hook(negate_output)
    [hook] = compiled._forward_hooks.values()
    assert hook == negate_output and hook.__name__ == "negate_output"
    prune.remove(compiled, "weight")
    torch.testing.assert_close(warm(compiled, X), -compiled.weight[:, 1])


def test_a_patch_of_a_compiled_modules_class_is_taken_back():
    compiled = firesteel.compile(Scaler())
    with mock.patch.object(type(compiled), "forward", lambda self, x: -x):
        assert warm(compiled, X).tolist() == [-1, -1]
    assert warm(compiled, X).tolist() == Scaler()(X).tolist() == [2, 2]


def test_fx_traces_a_parent_of_a_compiled_module():
    traced = torch.fx.symbolic_trace(nn.Sequential(firesteel.compile(Scaler()), nn.ReLU()))
    assert traced(X).tolist() == [2, 2]


def test_a_copy_keeps_references_to_the_compiled_module():
    compiled = firesteel.compile(Scaler())
    compiled.owners = [compiled]
    other = copy.deepcopy(compiled)
    assert other.owners[0] is other and through_pickle(type(compiled)) is Scaler


def test_compiled_module_keeps_its_checkpoint_keys():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert list(firesteel.compile(net).state_dict()) == list(net.state_dict())


def test_a_compiled_module_can_be_inspected_and_exported():
    assert inspect.getfullargspec(firesteel.compile(Scaler()).forward).args == ["self", "x"]
    assert torch.compile(firesteel.compile(Scaler()), backend="eager")(X).tolist() == [2, 2]
    assert torch.export.export(firesteel.compile(Scaler()), (X,)).module()(X).tolist() == [2, 2]
