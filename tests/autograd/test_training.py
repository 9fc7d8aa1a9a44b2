"""Autograd through compiled regions."""

import copy
import gc
import weakref

import firesteel
import pytest
import torch
import torch.nn.functional as F
from support import COMPILES_VARYING_BATCHES, LOOPBACK_INTERFACE, aten_ops, count, grads, same_as_eager, small_net
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.fixture(params=["aot_eager", "native"])
def backend(request):
    return request.param


def leaves(*shapes):
    return [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]


def agree(fn, experiment, cases=(5, 5, 5), tolerance=1e-4, **options):
    return same_as_eager(fn, cases=zip(cases), experiment=experiment, tolerance=tolerance, **options)


def attention(x, w):
    batch, length, _ = x.shape
    heads = F.linear(F.layer_norm(x, (8,), w[0]), w).view(batch, length, 2, 4).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
    logits = F.linear(F.gelu(mixed) + x, w)
    return F.cross_entropy(logits.flatten(0, 1), x.flatten(0, 1).argmax(1)), logits, heads


def writes_to_views(x, w):
    hidden = F.linear(x, w).add_(1)
    row = hidden[0]
    hidden[:, 1:].mul_(3).add_(w[1]).relu_()
    return row, hidden.sum(-1)


def residual_stream(x, w):
    states, shift = [], w.sin()
    for _ in range(3):
        x = x + (x @ shift).tanh()
        states.append(x)
    return states


def split_and_dropout(x, w):
    first, second = F.dropout(x @ w, 0.5).chunk(2, -1)
    return first, first.tanh() * second


def input_views(x, w):
    turned = w.t()
    return turned, (x @ turned).sigmoid(), x.detach() * 2


def without_a_rule(x, w):
    return [(x.abs() + 1).digamma().cumsum(1) @ w]


PROGRAMS = [attention, writes_to_views, residual_stream, split_and_dropout, input_views]


def gradients(fn, length):
    inputs = leaves((3, length, 8), (8, 8))
    results = [result for result in fn(*inputs) if result.requires_grad]
    return results, torch.autograd.grad(sum(result.sin().sum() for result in results), inputs + results)


@pytest.mark.parametrize("fn", [*PROGRAMS, without_a_rule])
def test_gradients_of_inputs_and_of_every_result(fn, backend):
    agree(fn, gradients, backend=backend, fullgraph=True)
    assert count("opaque_calls") == 0


@pytest.mark.parametrize("fn", PROGRAMS)
def test_gradients_with_varying_sizes(fn):
    agree(fn, gradients, (5, 6, 7, 1, 9, 9), fullgraph=True)
    assert count("opaque_calls") == 0 or not COMPILES_VARYING_BATCHES


@pytest.mark.parametrize("fn", PROGRAMS[1:])
def test_second_derivatives(fn):
    def experiment(fn, length):
        inputs = leaves((3, length, 8), (8, 8))
        slopes = torch.autograd.grad(sum(r.sin().sum() for r in fn(*inputs)), inputs, create_graph=True)
        return torch.autograd.grad(sum(slope.sin().sum() for slope in slopes), inputs), torch.rand(1)

    agree(fn, experiment, tolerance=2e-2)


def test_second_derivatives_of_an_input_that_a_later_step_overwrites():
    def fn(x, w):
        x[0] = (x[1] + w).exp()
        return (x * x).sum()

    def experiment(fn, rows):
        x, w = leaves((rows, 3), (3,))
        (slope,) = torch.autograd.grad(fn(x * 2, w), x, create_graph=True)
        return torch.autograd.grad(slope.sin().sum(), (x, w))

    agree(fn, experiment)


@pytest.mark.parametrize("is_frozen_first", [False, True])
def test_second_derivatives_after_a_parameter_is_frozen_or_thawed(is_frozen_first):
    def experiment(fn, rows):
        (x,), w = leaves((rows,)), nn.Parameter(torch.randn(rows), requires_grad=not is_frozen_first)
        loss = fn(x, w)
        w.requires_grad_(is_frozen_first)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    agree(lambda x, w: (x * w).sin().sum(), experiment)


def test_a_graph_can_run_twice_only_if_eager_saved_nothing(backend):
    def experiment(fn, rows):
        (x,) = leaves((rows,))
        shifted, doubled = fn(x)
        shifted.sum().backward(), shifted.sum().backward(), doubled.sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            doubled.sum().backward()
        return x.grad

    agree(lambda x: (x + 1, x * 2), experiment, backend=backend)


@pytest.mark.filterwarnings("error")
def test_a_function_that_first_ran_under_anomaly_detection_is_compiled_afterwards():
    compiled, x = firesteel.compile(torch.nn.Linear(4, 4)), torch.randn(2, 4)
    with torch.autograd.set_detect_anomaly(True):
        for _ in range(3):
            compiled(x).sum().backward()
    compiled(x).sum().backward()
    assert count("opaque_calls") == 0 and count("ir_nodes") > 0


@pytest.mark.parametrize("whole", [False, True])
def test_anomaly_detection_names_the_operator(whole):
    def step(x):
        loss = (x * 2).sqrt().sum()
        return loss.backward() if whole else loss

    compiled = firesteel.compile(step)
    for _ in range(3):
        compiled(torch.ones(3, requires_grad=True))
    assert count("compiled_runs") > 0
    with torch.autograd.set_detect_anomaly(True), pytest.warns(UserWarning), pytest.raises(RuntimeError, match="Sqrt"):
        compiled(torch.full((3,), -1.0, requires_grad=True)).backward()


def test_a_whole_step_gives_gradients_their_chosen_dtype():
    def experiment(fn, case):
        w = torch.randn(4, dtype=torch.bfloat16, requires_grad=True)
        w.grad_dtype = torch.float32 if case > 2 else torch.bfloat16
        fn(w)
        return w.grad

    agree(lambda w: w.square().sum().backward(), experiment, range(6))


def test_batched_gradients():
    def experiment(fn, rows):
        (x,) = leaves((rows,))
        return torch.autograd.grad(fn(x), x, torch.eye(rows), is_grads_batched=True)

    agree(lambda x: x.sin().cumsum(0), experiment)


def test_parameters_with_one_gradient_do_not_share_it(backend):
    def experiment(fn, rows):
        a, b = leaves((rows, 3), (rows, 3))
        fn(a, b).sum().backward()
        a.grad.zero_()
        return b.grad

    agree(lambda a, b: F.linear(torch.ones(2, 3), a + b).sin(), experiment, backend=backend)


def test_running_statistics_and_gradients_of_a_convolutional_net(backend):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    twin = copy.deepcopy(net)
    compiled = firesteel.compile(net, backend=backend, fullgraph=True)
    for x in torch.randn(4, 2, 3, 8, 8):
        for model in (compiled, twin):
            model(x).square().mean().backward()
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (net, twin)), rtol=1e-3, atol=1e-4)


def test_autocast(backend):
    def fn(x, w):
        with torch.autocast("cpu"):
            return [F.linear(F.linear(x, w).relu(), w).float().softmax(-1)]

    agree(fn, gradients, backend=backend, tolerance=5e-2)
    assert count("opaque_calls") == 0


def test_a_varying_float_reaches_the_backward(backend):
    def experiment(fn, case):
        (x,) = leaves((4,))
        return torch.autograd.grad(fn(x, case / 4).sum(), x)

    agree(lambda x, gain: (x * gain).sin(), experiment, range(1, 7), backend=backend)
    assert count("opaque_calls") == 0


def test_overwriting_a_result_is_refused_only_where_eager_saved_it(backend):
    def fn(x):
        total = x + 1
        return total, (total * 2).sin(), x.exp()

    compiled = firesteel.compile(fn, backend=backend)
    for _ in range(3):
        (x,) = leaves((4,))
        total, wave, growth = compiled(x)
        total.detach().zero_(), growth.detach().zero_()
        torch.testing.assert_close(torch.autograd.grad(wave.sum(), x)[0], 2 * (2 * x + 2).cos())
        with pytest.raises(RuntimeError, match="inplace operation"):
            growth.sum().backward()


@pytest.mark.parametrize("returns_it", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.gather(1, torch.zeros(2, 1, 4, dtype=torch.long)),
        lambda x: F.adaptive_avg_pool2d(x[1:], 3),
        lambda x: torch.view_as_real(torch.complex(x, x)) * 2,
        lambda x: torch.view_as_complex(x[..., :2]).gather(1, torch.zeros(2, 1, dtype=torch.long)).real,
    ],
)
def test_overwriting_what_eager_saves_only_for_its_sizes_is_refused(backend, use, returns_it):
    def fn(x):
        source = x + 1 if returns_it else x
        return source, use(source).sum()

    for callee in [fn, *[firesteel.compile(fn, backend=backend)] * 3]:
        source, loss = callee(leaves((2, 5, 4))[0].clone())
        source.detach().zero_()
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()
    assert count("compiled_runs") == 2


def test_overwriting_an_input_that_was_written_and_then_saved_is_refused(backend):
    def experiment(fn, rows):
        (w,), average = leaves((rows,)), torch.randn(rows)
        first, second = fn(average, w), fn(average, w)
        with pytest.raises(RuntimeError, match="inplace operation"):
            first.backward()
        return torch.autograd.grad(second, w)

    agree(lambda average, w: (average.mul_(0.5) * w).sum(), experiment, backend=backend)


def test_a_returned_data_tensor_has_a_version_of_its_own(backend):
    def experiment(fn, rows):
        (x,) = leaves((rows,))
        loss, data = fn(x)
        data.mul_(1)
        return torch.autograd.grad(loss, x)

    agree(lambda x: (x.sin().sum(), x.data), experiment, backend=backend)


def saved_elements(fn, *args, **options):
    compiled = firesteel.compile(fn, fullgraph=True, **options)
    for _ in range(3):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = compiled(*args)
        got = torch.autograd.grad(loss, args)
    torch.testing.assert_close(got, torch.autograd.grad(fn(*args), args), rtol=1e-3, atol=1e-3)
    return sum(tensor.numel() for tensor in saved if not any(tensor is arg for arg in args))


def layers(x, w, depth=6):
    for _ in range(depth):
        x = F.gelu(x @ w * 0.25)
    return x


def test_pointwise_results_are_computed_again_rather_than_saved():
    x, w = leaves((64, 16), (16, 16))
    assert saved_elements(lambda x, w: layers(x, w).sum(), x, w) == 6 * x.numel()


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_memory_budget(budget):
    x, w = leaves((64, 16), (16, 16))
    options = {"activation_memory_budget": budget}
    assert saved_elements(lambda x, w: layers(x, w).sum(), x, w, options=options) <= budget * 6 * x.numel()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_keep_only_what_passes_between_them(reentrant):
    def fn(x, w):
        for _ in range(3):
            x = checkpoint(layers, x, w, 3, use_reentrant=reentrant)
        return x.sum()

    def experiment(fn, _):
        x, w = leaves((64, 16), (16, 16))
        fn(x, w).backward()
        return x.grad, w.grad

    agree(fn, experiment)
    if not reentrant:
        assert saved_elements(fn, *leaves((64, 16), (16, 16))) == 2 * 64 * 16


def test_an_eager_checkpoint_around_a_compiled_function():
    def experiment(fn, _):
        x, w = leaves((4, 16), (16, 16))
        return torch.autograd.grad(checkpoint(fn, x, w, use_reentrant=False).sum(), (x, w))

    agree(layers, experiment)


def test_a_backward_lets_go_of_the_inputs():
    compiled, (w,) = firesteel.compile(lambda x, w: (x * w).sin().sum()), leaves((4,))
    for _ in range(3):
        x = torch.randn(4)
        loss, alive = compiled(x, w), weakref.ref(x)
        del x
        loss.backward()
        gc.collect()
    assert alive() is None


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_input_that_takes_in_its_own_result_is_freed(requires_grad):
    compiled, (w,) = firesteel.compile(lambda x, w: (x + w).relu()), leaves((4,))
    for _ in range(3):
        x = torch.randn(4, requires_grad=requires_grad) * 2
        x += compiled(x, w)
        alive = weakref.ref(x)
        del x
        gc.collect()
    assert alive() is None and count("compiled_runs") > 0


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_a_whole_step_under_a_schedule_is_one_region(kind, foreach):
    def train(compile):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
        optimizer = kind(net.parameters(), lr=1e-2, weight_decay=0.1, foreach=foreach)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @compile
        def step(x):
            optimizer.zero_grad()
            loss = net(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
            return loss

        losses = []
        for x in torch.randn(8, 3, 4):
            losses.append(step(x))
            schedule.step()
        return step, losses, list(net.parameters())

    step, *got = train(firesteel.compile)
    torch.testing.assert_close(got, list(train(lambda fn: fn)[1:]), rtol=1e-4, atol=1e-5)
    assert count("graph_breaks") == count("opaque_calls") == 0 and count("captures") <= 3
    assert not aten_ops(step, torch.randn(3, 4)) & {"tanh_backward", "mul", "mul_", "add_", "sqrt", "addcdiv_"}
    with pytest.raises(RuntimeError, match="a second time"):
        got[0][-1].backward()


def test_in_a_process_group_early_gradients_arrive_before_late_ones_are_computed(ascii_path, monkeypatch):
    def nodes_behind(tensor):
        found, todo = set(), [tensor.grad_fn]
        while todo:
            found.add(node := todo.pop())
            todo += [next for next, _ in node.next_functions if next and not hasattr(next, "variable")]
        return len(found)

    def fn(x, *weights):
        for weight in weights:
            x = F.linear(x, weight).tanh()
        return x

    def experiment(fn, _):
        inputs = leaves((2, 16), *[(16, 16)] * 8)
        return torch.autograd.grad(fn(*inputs).sum(), inputs)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    torch.distributed.init_process_group("gloo", f"file://{ascii_path}/meet", rank=0, world_size=1)
    try:
        compiled = agree(fn, experiment)
    finally:
        torch.distributed.destroy_process_group()
    assert 3 <= nodes_behind(compiled(*leaves((2, 16), *[(16, 16)] * 8))) <= 5


def test_a_recording_call_can_keep_no_activations():
    def experiment(compile):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 8))
        storages = []

        def fn(x):
            hidden = net(x + 1).tanh()
            storages.append(weakref.ref(hidden.untyped_storage()))
            changed = hidden * 2
            firesteel.disable(lambda: changed[0].zero_())()
            return (changed.sin() * x[:, :1].add_(1)).sum()

        loss = compile(fn)(torch.randn(6, 4))
        is_freed = storages[0]() is None
        loss.backward(retain_graph=True), loss.backward()
        return is_freed, ([p.grad for p in net.parameters()], net.state_dict(), torch.rand(1))

    with firesteel.set_stance("aot_eager_then_compile"):
        is_freed, got = experiment(firesteel.compile)
    torch.testing.assert_close(got, experiment(lambda fn: fn)[1])
    assert is_freed and count("kernels") == 0


def test_a_checkpoint_notices_that_its_argument_is_overwritten():
    def f(x):
        return torch.utils.checkpoint.checkpoint(lambda x: (x + 1).sin(), x, use_reentrant=False)

    for function in f, *[firesteel.compile(f, fullgraph=True)] * 3:
        result = function(x := torch.ones(4, requires_grad=True))
        x.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    assert count("compiled_runs") == 2


def checkpointed_step(block, **options):
    optimizer = torch.optim.SGD(block.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        y = torch.utils.checkpoint.checkpoint(block, x, **options)
        y += x
        y.square().mean().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize(
    ("norm", "options", "is_one_graph"),
    [
        (torch.nn.LayerNorm, {"use_reentrant": False, "debug": False}, True),
        (torch.nn.LayerNorm, {"use_reentrant": True}, False),
        (torch.nn.BatchNorm1d, {"use_reentrant": False}, False),
    ],
)
def test_a_whole_step_with_a_checkpoint_settles_down(norm, options, is_one_graph):
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), norm(8), torch.nn.GELU(), torch.nn.Linear(8, 8))
    eager_block, x = copy.deepcopy(block), torch.randn(4, 8, requires_grad=True)
    compiled, eager = firesteel.compile(checkpointed_step(block, **options)), checkpointed_step(eager_block, **options)
    captures = []
    for _ in range(8):
        compiled(x), eager(x)
        captures.append(count("captures"))
    torch.testing.assert_close(block.state_dict(), eager_block.state_dict())
    assert captures[3] == captures[-1] and count("eager_calls") == 0
    assert (count("graph_breaks") == 0) == is_one_graph


def test_both_runs_of_a_reentrant_checkpoint_are_compiled():
    def f(x):
        return torch.utils.checkpoint.checkpoint(lambda x: x.sin().cos(), x, use_reentrant=True)

    x, compiled = torch.randn(4, requires_grad=True), firesteel.compile(f, fullgraph=True)
    for _ in range(3):
        compiled(x).sum().backward()
    torch.testing.assert_close(x.grad, -3 * x.sin().sin() * x.cos())
    assert count("compiled_runs") == 4 and count("kernels") > 0


def test_backward_of_a_compiled_forward_is_fused():
    net, x = small_net(), torch.randn(4, 5)
    twin = copy.deepcopy(net)
    compiled = firesteel.compile(net)
    for _ in range(3):
        compiled(x).sum().backward()
        twin(x).sum().backward()
    torch.testing.assert_close(grads(net), grads(twin))
    assert not aten_ops(lambda: compiled(x).sum().backward()) & {"tanh_backward", "sigmoid_backward"}


def test_double_backward_through_a_compiled_function():
    def penalty(f, x):
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.pow(2).sum(), x)

    def f(x):
        return (x.sin() * x).tanh()

    compiled, x = firesteel.compile(f), torch.randn(6, requires_grad=True)
    for _ in range(3):
        torch.testing.assert_close(penalty(compiled, x), penalty(f, x))
    assert count("compiled_runs") > 0


def test_checkpointed_region_saves_only_its_input():
    def f(x, w):
        return checkpoint(lambda h: ((h @ w).tanh() @ w).tanh() @ w, x, use_reentrant=False).sum()

    x, w = torch.randn(512, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    compiled = firesteel.compile(f, fullgraph=True)
    for _ in range(3):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            loss = compiled(x, w)
        got = torch.autograd.grad(loss, (x, w))
    torch.testing.assert_close(got, torch.autograd.grad(f(x, w), (x, w)), rtol=1e-3, atol=1e-2)
    assert count("compiled_runs") > 0 and 0 < sum(saved) < 2 * x.numel()
