"""Layers and optimizers for which CUDA has operators of its own."""

import contextlib
import copy

import firesteel
import pytest
import torch
import torch.nn.functional as F
from on_device import assert_close, copies_in, once_compiled, randn
from support import count, logged
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@pytest.fixture(params=BACKENDS)
def attention(request, device):
    if device.type != "cuda":
        request.getfixturevalue("controls").state.attention = request.param
    with sdpa_kernel(BACKENDS[request.param]) if device.type == "cuda" else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize(("dropout", "mode"), [(0.0, "default"), (0.25, "default"), (0.25, "reduce-overhead")])
def test_attention_and_its_gradient_stay_in_the_graph(attention, dropout, mode, device, replays):
    def fn(x):
        query, key, value = (part.view(2, -1, 2, 64).transpose(1, 2) for part in (x * 0.5).chunk(3, 2))
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True).sin()

    def observe(fn, x):
        torch.manual_seed(1)
        return (y := fn(x)), torch.autograd.grad(y, x, torch.ones_like(y))

    is_plain = mode == "default"
    compiled = firesteel.compile(fn, mode=mode, dynamic=is_plain and not dropout)
    for length in (5, 7)[: 1 + (not dropout)]:
        x = randn(device, 2, length, 384).bfloat16().requires_grad_()
        with logged("aot_graphs") as graphs:
            got = once_compiled(observe, compiled, x, calls=4 if is_plain else 6)
        assert_close(got, observe(fn, x), tolerance=3e-2)
        assert (length == 5) == any(f"product_{attention}_attention_backward" in graph for graph in graphs)
    assert count("opaque_calls") == 0 and (is_plain or replays)


@torch.no_grad()
def test_decoding_copies_no_cache(attention, device, launches):
    def step(x, position, caches):
        for cache in caches:
            cache.index_copy_(3, position, torch.stack([x, x * 2]))
            x = F.scaled_dot_product_attention(x, cache[0], cache[1]).tanh()
        return x

    x, position = randn(device, 1, 2, 1, 64).half(), torch.tensor([3]).to(device)
    ours = [randn(device, 2, 1, 2, 256, 64).half() for _ in range(2)]
    eagers, compiled = [it.clone() for it in ours], firesteel.compile(step)
    got = once_compiled(compiled, x, position, ours)
    assert_close((got, ours), (step(x, position, eagers), eagers), tolerance=1e-2)
    assert count("opaque_calls") == 0 and list(ours[0].shape) not in copies_in(compiled, x, position, ours)


@pytest.mark.parametrize("training", [False, True])
def test_cudnns_batch_norm_is_fused(training, device, launches):
    def fn(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training).relu()

    def observe(fn):
        statistics = torch.zeros(6, device=device), torch.ones(6, device=device)
        y = fn(*leaves, *statistics)
        return y, statistics, torch.autograd.grad(y, leaves, y.detach().cos())

    leaves = [randn(device, *shape, grad=True) for shape in [(4, 6, 5, 5), (6,), (6,)]]
    assert_close(once_compiled(observe, firesteel.compile(fn)), observe(fn), tolerance=1e-3)
    assert launches and count("opaque_calls") == count("aten_steps") == 0


@pytest.mark.parametrize("layer", ["layer", "batch"])
def test_statistics_of_half_tensors_keep_their_precision(layer, device):
    def fn(x, weight):
        if layer == "layer":
            return F.layer_norm(x, weight.shape, weight)
        return torch.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5)[0]

    def gradient(fn, *leaves):
        leaves = [it.detach().requires_grad_() for it in leaves]
        return torch.autograd.grad(fn(*leaves), leaves[1], seed.to(leaves[0]))[0].cpu().double()

    x, weight, seed = ((randn(device, *shape) + 9).bfloat16() for shape in [(64, 48), (48,), (64, 48)])
    exact = gradient(fn, x.cpu().double(), weight.cpu().double())
    ours, eagers = once_compiled(gradient, firesteel.compile(fn), x, weight), gradient(fn, x, weight)
    assert (ours - exact).norm() <= 1.5 * (eagers - exact).norm() and count("opaque_calls") == 0


@pytest.mark.parametrize("softmax", [torch._softmax, torch._log_softmax])
def test_softmax_from_half_to_float(softmax, device):
    def observe(fn):
        return (y := fn(x)), torch.autograd.grad(y, x, y.detach().sin())

    def fn(x):
        return softmax(x, 1, True)

    x = randn(device, 5, 33).half().requires_grad_()
    got, want = once_compiled(observe, firesteel.compile(fn)), observe(fn)
    assert_close(got[0], want[0], tolerance=1e-5)
    assert_close(got[1], want[1], tolerance=5e-3)
    assert count("opaque_calls") == count("aten_steps") == 0


def test_products_are_padded(device, launches):
    def observe(fn):
        return (y := fn(*leaves)), torch.autograd.grad(y, leaves, y.detach().cos())

    def fn(x, weight, bias):
        return F.linear(x, weight, bias)

    leaves = [(randn(device, *shape) / 8).bfloat16().requires_grad_() for shape in [(256, 259), (261, 259), (261,)]]
    with logged("schedule") as schedules:
        got = once_compiled(observe, firesteel.compile(fn))
    assert_close(got, observe(fn), tolerance=3e-2)
    products = [line for schedule in schedules for line in schedule.splitlines() if "mm(" in line]
    assert len(products) == 3 and all("264" in line and "259" not in line and "261" not in line for line in products)


OPTIMIZERS = {
    "foreach": lambda it: torch.optim.AdamW(it, foreach=True),
    "one by one": lambda it: torch.optim.AdamW(it, foreach=False),
    "fused": lambda it: torch.optim.AdamW(it, fused=True),
    "fused, with all options": lambda it: torch.optim.Adam(
        it, fused=True, amsgrad=True, maximize=True, weight_decay=0.1
    ),
    "fused SGD": lambda it: torch.optim.SGD(it, 0.1, momentum=0.9, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_takes_a_few_launches_and_no_copy(name, device, launches):
    def train(compile):
        parameters = [nn.Parameter(it.clone()) for it in start]
        for parameter in parameters:
            parameter.grad = parameter.detach().sin()
        optimizer = OPTIMIZERS[name](parameters)
        once_compiled(step := compile(optimizer.step), calls=6)
        launches.clear()
        return copies_in(step), parameters, list(optimizer.state.values())

    start = [randn(device, 16, 1 + at) for at in range(8)]
    want, (copies, *got) = train(lambda step: step)[1:], train(firesteel.compile)
    assert_close(tuple(got), want, tolerance=1e-5)
    assert not [shape for shape in copies if len(shape) == 2] and len(launches) <= 4
    assert name == "fused SGD" or launches and count("opaque_calls") == 0


@pytest.mark.parametrize("name", ["foreach", "fused"])
def test_a_learning_rate_that_varies_costs_no_copy(name, device):
    def train(compile):
        (parameter := nn.Parameter(start.clone())).grad = start.sin()
        step = compile((optimizer := OPTIMIZERS[name]([parameter])).step)
        for call in range(8):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + call)
            copies = copies_in(step) if call == 7 else step()
            firesteel.wait_for_kernels()
        return copies, parameter

    start = randn(device, 16, 3)
    (_, want), (copies, got) = train(lambda step: step), train(firesteel.compile)
    assert_close(got, want, tolerance=1e-5)
    assert [16, 3] not in copies


def test_a_counter_on_the_cpu_is_not_raised_again_by_a_backward(device):
    def fn(x):
        y = x.sin()
        counter.add_(1)
        return y * counter.item()

    counter, x, compiled = torch.zeros(()), randn(device, 4, grad=True), firesteel.compile(fn)
    for call in range(1, 7):
        assert_close(torch.autograd.grad(compiled(x).sum(), x, create_graph=call == 6)[0], x.cos() * call)
        assert firesteel.wait_for_kernels() and counter.item() == call


def test_a_fused_optimizer_unscales_and_skips(device, launches):
    def update(tensors, step, scale, has_overflowed):
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        options |= {"amsgrad": False, "maximize": False, "grad_scale": scale, "found_inf": has_overflowed}
        torch._fused_adamw_(*[[it] for it in tensors], [], [step], **options)

    def observe(fn, has_overflowed):
        fn(tensors := [it.clone() for it in start], *(torch.tensor(it).to(device) for it in (3.0, 8.0, has_overflowed)))
        return tensors

    start, compiled = [randn(device, 40).abs() for _ in range(4)], firesteel.compile(update)
    for has_overflowed in 0.0, 1.0:
        assert_close(once_compiled(observe, compiled, has_overflowed), observe(update, has_overflowed), tolerance=1e-5)
    assert launches and count("opaque_calls") == 0


def test_a_counter_on_the_cpu_is_raised_once_whatever_becomes_of_the_run(device):
    def fn(x, counter, ids):
        y = x.sin()
        before = counter.item()
        counter += 1
        return y * before + counter.item(), torch.zeros(3)[ids]

    counter, compiled = torch.zeros(()), firesteel.compile(fn)
    for call, length in enumerate([4, 4, 4, 4, 5, 6, 32, 1, 4]):
        x = randn(device, length)
        assert_close(compiled(x, counter, torch.tensor([0]))[0], x.sin() * call + call + 1)
        firesteel.wait_for_kernels()
    with pytest.raises(IndexError):
        compiled(x, counter, torch.tensor([3]))
    assert counter.item() == 10


@pytest.mark.parametrize("fused", [False, True])
def test_a_gpt2_training_step_is_one_graph(fused, device, launches):
    transformers = pytest.importorskip("transformers")

    def train(model, compile):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=fused or None)

        @compile
        def step():
            optimizer.zero_grad()
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(1)
        return step, once_compiled(step, calls=5)

    config = transformers.GPT2Config(vocab_size=48, n_positions=8, n_embd=64, n_layer=1, n_head=1)
    model, ids = transformers.GPT2LMHeadModel(config).bfloat16().train(), torch.randint(48, (2, 8)).to(device)
    (_, want), (step, got) = (train(copy.deepcopy(model).to(device), it) for it in (lambda it: it, firesteel.compile))
    assert_close(got, want, tolerance=5e-2)
    launches.clear()
    runs = count("compiled_runs")
    assert not [shape for shape in copies_in(step) if shape in [list(it.shape) for it in model.parameters()]]
    assert launches and count("compiled_runs") == runs + 1 and count("opaque_calls") == count("graph_breaks") == 0


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(device, launches, monkeypatch):
    def fn(query, key, value):
        return flex_attention(query, key, value, lambda score, _, head, i, j: score + slopes[head] * (j - i), mask)

    def by_formula(query, key, value):
        distances = (positions := torch.arange(160, device=device)) - positions[:, None]
        scores = query @ key.mT / 4 + slopes[:, None, None] * distances
        return scores.masked_fill(distances > 0, -torch.inf).softmax(3) @ value

    def observe(fn):
        return (y := fn(*leaves)), torch.autograd.grad(y, leaves, y.detach().cos())

    slopes, leaves = randn(device, 2).abs() / 9, [randn(device, 1, 2, 160, 16, grad=True) for _ in range(3)]
    mask = create_block_mask(lambda batch, head, i, j: j <= i, None, None, 160, 160, "cpu").to(device)
    assert_close(once_compiled(observe, firesteel.compile(fn, fullgraph=True)), observe(by_formula), tolerance=1e-3)
    assert launches


def test_flex_attention_with_options_and_its_log_sum_exp(device):
    def fn(x):
        out, aux = flex_attention(x, x, x, kernel_options={"BLOCK_M": 32}, return_aux=AuxRequest(lse=True))
        return out * aux.lse[..., None]

    def by_formula(x):
        scores = x @ x.mT / 4
        return scores.softmax(-1) @ x * scores.logsumexp(-1, keepdim=True)

    x = randn(device, 1, 2, 24, 16)
    assert_close(once_compiled(firesteel.compile(fn, fullgraph=True), x), by_formula(x))
