"""The operator table's shape rules against PyTorch's fake CUDA tensors, which need no GPU.

The calls come from the samples of PyTorch's operator database and their gradients, from `listed_calls`, and for the
rest from their schemas.
"""

import collections
import itertools
import logging
import re

import pytest
import torch
from firesteel import _core
from support import needs_torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten

RULES = set(_core.operator_names())
SAMPLES = 2
CALLS_OF_A_FORM = 2


def is_telling(values):
    return all(it.layout == torch.strided and 1 < it.numel() <= 1000 for it in values if torch.is_tensor(it))


class Collector(TorchDispatchMode):
    """Keeps a few calls of each operator that has a rule, for each combination of dtypes."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() in RULES:
            tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
            found = self.calls[op, *dict.fromkeys(it.dtype for it in tensors)]
            if len(found) < CALLS_OF_A_FORM and is_telling(tensors[:1]):
                found.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def database_calls():
    from torch.testing._internal.common_methods_invocations import op_db

    collector = Collector()
    for op, dtype in itertools.product(op_db, (torch.bfloat16, torch.float32, torch.int64)):
        supported = op.supported_dtypes("cpu")
        if dtype not in supported or dtype == torch.float32 and torch.bfloat16 in supported:
            continue
        grad = op.supports_autograd and dtype.is_floating_point
        # `sample_inputs` would search the whole stack for the running test, which takes most of the time.
        samples = op.sample_inputs_func(op, "cpu", dtype, grad)
        for sample in itertools.islice((it for it in itertools.islice(samples, 8) if is_telling([it.input])), SAMPLES):
            try:
                with collector:
                    results = tree_leaves(op.op(sample.input, *sample.args, **sample.kwargs))
                    roots = [it for it in results if torch.is_tensor(it) and it.requires_grad]
                    torch.autograd.backward(roots, [torch.ones_like(it) for it in roots])
            except (RuntimeError, AssertionError, TypeError):
                continue  # The CPU lacks the operator, or its gradient in this dtype.
    return [call for calls in collector.calls.values() for call in calls]


def forms(results):
    """The dtype and sizes of each result, and the strides that matter."""
    return [
        it and (it[0], list(it[1]), [step for size, step in zip(*it[1:]) if size > 1 and 0 not in it[1]])
        for it in results
    ]


def on_fakes(mode, op, args, kwargs):
    def fake(it):
        if isinstance(it, torch.Tensor):
            return torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device="cuda")
        return torch.device("cuda") if isinstance(it, torch.device) else it

    with mode:
        results = tree_leaves(op(*tree_map(fake, args), **tree_map(fake, kwargs)))
    return [it if it is None else (it.dtype, it.shape, it.stride()) for it in results if not isinstance(it, int)]


def empty(*sizes, dtype=torch.bfloat16):
    return torch.empty(sizes, dtype=dtype)


def listed_calls():
    """Calls that only CUDA has, and those that the database's first samples miss and no schema suggests."""
    half, wide, ids = empty(4, 16, dtype=torch.half), empty(4, 16, dtype=torch.float), torch.zeros(4, dtype=torch.long)
    row, image, volume = empty(4), empty(2, 4, 6, 6), empty(2, 4, 6, 6, 6)
    for softmax in "_softmax", "_log_softmax":
        yield softmax, half, 1, True
        yield f"{softmax}_backward_data", wide, wide, 1, torch.half
    for weight, training in itertools.product((row, row.float()), (False, True)):
        yield "native_batch_norm", image, *[weight] * 4, training, 0.1, 1e-5
        yield "native_batch_norm_backward", image, image, *[weight] * 3, *[row.float()] * 2, training, 1e-5, [True] * 3
        yield "_native_batch_norm_legit_no_training", image, *[weight] * 4, 0.1, 1e-5
        yield "_native_batch_norm_legit.no_stats", image, weight, weight, True, 0.1, 1e-5
    for x in empty(2, 3, 40, 64), empty(2, 40, 3, 192)[..., :64].transpose(1, 2):
        sums, seed, bias = empty(2, 3, 40, dtype=torch.float), ids[0], empty(2, 3, 40, 40)
        prefix, lengths = "_scaled_dot_product", (None, None, 40, 40, 0.0, False)
        yield f"{prefix}_flash_attention", x, x, x
        yield f"{prefix}_flash_attention_backward", *[x] * 5, sums, *lengths, ids[:2], seed
        yield f"{prefix}_cudnn_attention", x, x, x, bias, True
        yield f"{prefix}_cudnn_attention_backward", *[x] * 5, sums, seed, seed, bias, *lengths
        yield from ((f"{prefix}_efficient_attention", x, x, x, bias, it) for it in (False, True))
        yield f"{prefix}_efficient_attention_backward", *[x] * 4, bias, x, sums, seed, seed, 0.0, [True] * 3 + [False]
    for x, suffix in (image, "2d"), (volume, "3d"):
        rank = x.dim() - 2
        for kind in "upsample_nearest", "_upsample_nearest_exact":
            yield kind + suffix, x, [9] * rank
            yield f"{kind}{suffix}_backward", x, [6] * rank, [2, 4] + [3] * rank
        for kind in "reflection_pad", "replication_pad":
            yield kind + suffix, x, [1] * 2 * rank
            yield f"{kind}{suffix}_backward", empty(2, 4, *[8] * rank), x, [1] * 2 * rank
    for kind in "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa":
        yield kind, image.float(), [9, 9], False
        yield f"{kind}_backward", image.float(), [6, 6], [2, 4, 3, 3], False
    yield "grid_sampler_3d_backward", *[volume.float()] * 2, empty(2, 6, 6, 6, 3).float(), 0, 0, False, [True] * 2
    yield "nll_loss2d_forward", image, ids.new_zeros(2, 6, 6), None, 1, -100
    yield "unfold_backward", empty(3, 2), [4], 0, 2, 1
    yield "clamp", half, 0, 1
    yield from ((name, ids.bool()) for name in ("_is_all_true", "_is_any_true"))
    yield "im2col", image, [2, 2], [1, 1], [0, 0], [1, 1]
    yield "nll_loss2d_backward", empty(), image, ids.new_zeros(2, 6, 6), None, 1, -100, empty()
    yield "_weight_norm_interface", half, half[:, :1].clone(), 0
    yield "_weight_norm_interface_backward", half, half, half[:, :1].clone(), wide[:, :1].clone(), 0
    yield "_grouped_mm", empty(16, 16), empty(4, 16, 16), ids.int()
    yield "_int_mm", empty(32, 16, dtype=torch.int8), empty(16, 8, dtype=torch.int8)
    yield "_unsafe_index.Tensor", half, [ids]
    yield from ((name, half, [ids], half) for name in ("_index_put_impl", "_unsafe_index_put"))
    yield "index_reduce", half, 0, ids, half, "amax"
    yield "scatter.value_reduce", row, 0, ids, 2
    yield "repeat_interleave.Tensor", ids
    yield from ((name, half, torch.bfloat16) for name in ("view.dtype", "view_copy.dtype"))
    yield from ((name, half, [1, 3]) for name in ("unsafe_split_with_sizes", "unsafe_split_with_sizes_copy"))
    yield from ((name, half, [8, 8], [8, 1]) for name in ("_reshape_alias", "_reshape_alias_copy"))


KEYWORDS = {"aten::scatter.value_reduce": {"reduce": "add"}, "aten::repeat_interleave.Tensor": {"output_size": 9}}


def overload(name):
    stem, _, form = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, stem, None), form or "default", None)


def calls_from_schema(op):
    for x in empty(4, 4), empty(4, 4, dtype=torch.int64), empty(), empty(4, 4, dtype=torch.float):
        for number in 1, 2:
            values = {"Tensor": x, "List[Tensor]": [x, x], "List[number]": [2, 2], "number": 2, "float": 0.5}
            values |= {"int": number, "List[int]": [4, 4] if number == 2 else [1], "bool": True, "str": "floor"}
            values |= {"ScalarType": torch.float32}
            required = [it for it in op._schema.arguments if not it.has_default_value()]
            kinds = [re.sub(r"Optional\[(.*)\]", r"\1", str(it.real_type).replace("SymInt", "int")) for it in required]
            given = [(it, values.get(kind)) for it, kind in zip(required, kinds)]
            kwargs = {it.name: value for it, value in given if it.kwarg_only}
            yield op, tuple(value for it, value in given if not it.kwarg_only), kwargs


def comparable(op, theirs):
    """Their results as a rule lists them, which is without the arguments that are written."""
    if all(it.is_write for it in op._schema.returns):
        return []
    if op.name().startswith("aten::_scaled_dot_product") and len(theirs) == 7:
        # See `_gpu/attention.py`.
        return theirs[:2] + [(torch.int64, *it[1:]) for it in theirs[4:6]]
    return theirs


@needs_torch("2.16", "PyTorch's own account of some operators is wrong")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="only a torch that is built for CUDA has its fakes")
def test_every_rule_gives_what_cuda_does(monkeypatch):
    monkeypatch.setattr(logging.getLogger(FakeTensorMode.__module__), "disabled", True)
    mode, checked, faults = FakeTensorMode(), set(), {}

    def check(op, args, kwargs, may_be_invalid):
        args, kwargs = tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
        try:
            ours = forms(_core.results_on_cuda(op, args, kwargs))
            theirs = forms(comparable(op, on_fakes(mode, op, args, kwargs)))
        except Exception as error:
            if may_be_invalid or isinstance(error, _core.Refusal):
                return
            raise
        checked.add(op.name())
        if ours != theirs:
            faults.setdefault(op.name(), f"{ours} for {theirs}")

    for call in database_calls():
        check(*call, False)
    for name, *args in listed_calls():
        if op := overload(name):
            check(op, tuple(args), KEYWORDS.get(op.name(), {}), False)
    # The table derives some `_copy` and `_foreach_` forms that PyTorch does not have.
    existing = {name: op for name in RULES if (op := overload(name))}
    for name in existing.keys() - checked:
        for call in calls_from_schema(existing[name]):
            if name not in checked:
                check(*call, True)
    assert faults == {}
    # The rules of these two refuse every call.
    assert existing.keys() - checked == {"aten::as_strided_copy", "aten::as_strided_scatter"}
