"""Whatever goes wrong, a call gives eager's result or a Python exception, and the next call works."""

import copy
import itertools
import pickle
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import firesteel
import pytest
import torch
from firesteel import _logs
from support import count, run_script, same_as_eager, warm
from torch.testing import assert_close

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork, timers or limits on memory")


def test_one_function_called_from_many_threads():
    def f(x):
        return (x.sin() @ x.t()).softmax(-1).cumsum(-1)

    inputs = [torch.randn(20 + i % 7, 300) for i in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(firesteel.compile(f), inputs)), [f(x) for x in inputs], rtol=1e-3, atol=1e-4)
    assert count("compiled_runs") > 300


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("where", ["inside", "outside", "across a break"])
def test_threads_train_while_another_resets(restless_threads, where):
    def loss(x, weight):
        hidden = (x @ weight).tanh()
        if where == "across a break":
            firesteel.graph_break()
        loss = hidden.square().mean()
        return loss if where == "outside" else torch.autograd.grad(loss, weight)[0]

    def work(turn):
        if turn % 40 == 39:
            assert count("fallbacks") == 0
            firesteel.reset()
        x, weight = torch.randn(5 + turn % 3, 8), torch.randn(8, 8, requires_grad=True)
        got, want = compiled(x, weight), loss(x, weight)
        if where == "outside":
            got, want = (torch.autograd.grad(it, weight) for it in (got, want))
        assert_close(got, want)

    compiled = firesteel.compile(loss)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(150)))
    warm(work, 0)
    assert count("compiled_runs") > 0


def test_a_compiled_loop_lets_other_threads_run():
    def spin(x, done):
        while not done:
            x = x + 1
        return x

    done = []
    threading.Timer(0.2, done.append, [True]).start()
    assert firesteel.compile(spin)(torch.zeros(1), done) > 0


def test_a_function_is_entered_again_from_eager_code_a_hook_and_a_finaliser():
    class Finalised:
        def __del__(self):
            seen.append(compiled(torch.ones(2), 0))

    @firesteel.disable
    def again(x, depth):
        Finalised()
        return compiled(x, depth - 1)

    def f(x, depth):
        return again(x * 2, depth) + 1 if depth else x.square()

    compiled, seen = firesteel.compile(f), []
    for _ in range(4):
        x = torch.full((2,), 0.5, requires_grad=True)
        x.register_hook(lambda gradient: compiled(gradient, 1))
        result = compiled(x, 2)
        result.sum().backward()
        assert_close((result, x.grad), (torch.full((2,), 6.0), torch.full((2,), 1025.0)))
    assert_close(seen, [torch.ones(2)] * 12)
    assert count("compiled_runs") > 20


@on_linux
@pytest.mark.parametrize("is_warm", [False, True])
def test_data_loader_workers_inherit_a_compiled_function(is_warm):
    def collate(rows):
        return compiled(rows[0]), count("compiled_runs"), count("fallbacks")

    def f(x):
        return (x @ x).softmax(-1)

    compiled, images = firesteel.compile(f), torch.randn(8, 256, 256) / 4
    if is_warm:
        warm(compiled, images[0])
    before = count("compiled_runs")
    loader = torch.utils.data.DataLoader(
        images, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=300
    )
    results, runs, fallbacks = zip(*loader)
    assert_close(torch.stack(results), f(images))
    assert runs[-1] >= before + 3 and not any(fallbacks)
    assert_close(warm(compiled, images[0]), f(images[0]))


class Alarm:
    """Raises `KeyboardInterrupt` as Ctrl-C does, after so many seconds."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __enter__(self):
        self.previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, self.seconds)

    def __exit__(self, *exception):
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self.previous)


@on_linux
@pytest.mark.parametrize("body", ["pass", "x = x + 1", "x = x + 1 if x.sum() > 0 else x"])
def test_ctrl_c_reaches_the_handler_around_an_endless_loop(body):
    scope = {}
    loop = f"for _ in range(10**15):\n   {body}"
    exec(f"def f(x):\n try:\n  {loop}\n except KeyboardInterrupt:\n  return 'stopped'", scope)
    compiled = firesteel.compile(scope["f"])
    for _ in range(3):
        with Alarm(0.3):
            assert compiled(torch.ones(2)) == "stopped"


def make_training_step():
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 2))

    def forward(x):
        hidden = net(x).reshape(-1)
        return (hidden.sin() if hidden.sum() < 1e9 else hidden).sum()

    def step(forward, x):
        return torch.autograd.grad(forward(x), list(net.parameters()))

    return forward, step


@pytest.mark.filterwarnings("error")
def test_ctrl_c_in_each_piece_of_python_that_the_compiler_runs():
    """Signals are handled only where Python code runs, so each pair of caller and callee is interrupted once."""
    (forward, step), x, places = make_training_step(), torch.randn(3, 8), set()
    want, usual = step(forward, x), sys.gettrace()

    def interrupt(frame, event, argument):
        place = frame.f_code, frame.f_back.f_code, count("captures"), count("compiled_runs")
        if place not in places and frame.f_code.co_name not in ("__del__", "_remove", "remove", "cb", "<genexpr>"):
            places.add(place)
            raise KeyboardInterrupt

    for known in itertools.count():
        firesteel.reset()
        compiled, was_interrupted = firesteel.compile(forward), False
        try:
            sys.settrace(interrupt)
            for _ in range(2):
                compiled(x)
        except KeyboardInterrupt:
            was_interrupted = True
        finally:
            sys.settrace(usual)
        if len(places) == known:
            break
        assert was_interrupted, "Ctrl-C was lost"
        assert_close(warm(step, compiled, x), want)
        assert count("compiled_runs") > 0 and count("opaque_calls") == count("fallbacks") == 0
        assert torch.is_grad_enabled()
    assert len(places) > 10


def on_a_small_stack(fn, *args):
    usual = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(fn, *args).result()
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize("through", [lambda call: call, firesteel.disable], ids=["inlined", "eager"])
def test_deep_recursion(through):
    def f(x, depth):
        return again(x + 1, depth - 1) if depth else x

    compiled = firesteel.compile(f)
    again = through(compiled)
    for _ in range(3):
        with pytest.raises(RecursionError):
            on_a_small_stack(compiled, torch.zeros(1), 10**6)
        assert compiled(torch.zeros(1), 100) == 100
    assert count("compiled_runs") > 0


@pytest.mark.parametrize("link", [lambda rest: (rest,), lambda rest: [rest], lambda rest: {0: rest}])
def test_deeply_nested_containers_go_in_and_out(link):
    def wrap(x, chain, times):
        for _ in range(times):
            chain = link(chain)
        return x + 1, chain

    def depth(chain):
        return next(level for level in itertools.count() if (chain := chain[0]) is None) + 1

    x, compiled = torch.zeros(1), firesteel.compile(wrap)
    for _ in range(2):
        made = compiled(x, None, 20_000)[1]
        assert depth(made) == 20_000 and depth(compiled(x, made, 1)[1]) == 20_001


@pytest.mark.parametrize("link", ["x = x * 0.5 + 1", "x = x.t()", "x[0] += 1", "x = torch.cat([x[1:], x[:1]])"])
def test_a_long_chain_of_operations_fits_a_small_stack(link, pytestconfig):
    scope, length = {"torch": torch}, 10_000 if pytestconfig.getoption("long") else 4_000 if ".t()" in link else 600
    exec("def f(x):\n x = x.clone()\n" + f" {link}\n" * length + " return x", scope)
    on_a_small_stack(same_as_eager, scope["f"], torch.ones(2, 2))


def test_a_graph_ends_at_the_limit_of_its_length():
    def f(x, depth):
        return f(f(x, depth - 1), depth - 1) if depth else (((x + 1) + 1) + 1) + 1

    compiled, x = firesteel.compile(f, backend="eager", fullgraph=True), torch.zeros((), dtype=torch.int64)
    assert [compiled(x, 15) for _ in range(2)] == [4 << 15] * 2
    assert count("captures") == count("compiled_runs") == 2


@pytest.mark.parametrize("what", ["result", "intermediate"])
def test_a_failed_allocation_raises_eagers_error(what):
    def f(x, total, rows):
        total += 1
        wide = x.expand(rows, rows, -1).exp()
        return wide if what == "result" else wide.sort().values.sum()

    compiled, x, total = firesteel.compile(f, dynamic=True), torch.randn(4), torch.zeros(())
    warm(compiled, x, total, 3)
    with pytest.raises(RuntimeError, match="allocate memory|not enough memory: you tried to allocate"):
        compiled(x, total, 1 << 24)
    before = count("compiled_runs")
    assert total in (3, 4), "a write was repeated"
    assert_close(compiled(x, total.zero_(), 5), f(x, total, 5))
    assert total == 2 and count("compiled_runs") == before + 1


PANIC_PLACES = """trace_bytecode guards graph_breaks guard_times sym_node lower aot_graphs
    aot_joint_graph autograd optimise post_grad_graphs schedule fuse kernel_code emit benchmarking""".split()


@pytest.mark.parametrize("place", PANIC_PLACES)
@pytest.mark.filterwarnings("ignore:Firesteel met an internal error")
def test_a_panic_in_each_stage(place):
    """A listener to a log raises the exception that stands for a panic, which goes on in Rust as a real one."""
    (forward, step), x = make_training_step(), torch.randn(3, 8)
    want = step(forward, x)
    warm(firesteel.compile(forward), x)
    # Each extension module has its own class, and Firesteel is imported first.
    panic = next(kind for kind in BaseException.__subclasses__() if kind.__name__ == "PanicException")

    def listener(entry):
        if next(entries) == victim:
            raise panic("injected")

    # The later entries come from the second graph, or from a backward.
    for victim in range(3):
        firesteel.reset()
        compiled, entries, raised = firesteel.compile(forward, dynamic=True), itertools.count(), 0
        with _logs.listening({place}, listener):
            for _ in range(4):
                try:
                    assert_close(step(compiled, x), want)
                except RuntimeError as error:
                    assert "internal error: injected" in str(error) and place in ("guard_times", "benchmarking")
                    raised += 1
        assert raised + count("fallbacks") == (next(entries) > victim) and raised + count("fallbacks") + victim > 0
    firesteel.reset()
    assert_close(warm(step, firesteel.compile(forward), x), want)
    assert count("compiled_runs") > 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copy_of_a_compiled_module_has_its_own_weights(duplicate):
    compiled, x = firesteel.compile(torch.nn.Linear(3, 3, bias=False)), torch.randn(2, 3)
    before = warm(compiled, x)
    twin = duplicate(compiled)
    twin.weight.data.mul_(2)
    assert_close((warm(twin, x), compiled(x)), (before * 2, before))
    assert count("compiled_runs") >= 4


def test_an_old_torch_is_refused_by_name(tmp_path):
    source = """
import torch
torch.__version__ = "2.9.1+cpu"
try:
    import firesteel
except ImportError as error:
    print(error)
"""
    assert run_script(tmp_path, source).stdout == "Firesteel needs torch 2.11 or later, and this is 2.9.1+cpu\n"


@pytest.mark.parametrize("error", [NameError, NotImplementedError])
def test_an_exception_of_our_own_in_lowering_is_a_fault(monkeypatch, error):
    def broken(*args):
        raise error("injected")

    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        same_as_eager(layer, x)
        firesteel.reset()
        monkeypatch.setattr(sys.modules["firesteel._torch.expansions"], "linear", broken)
        with warnings.catch_warnings(action="ignore"):
            same_as_eager(layer, x)
    assert count("fallbacks") == 1
    firesteel.reset()


def test_a_run_owns_its_inputs():
    """Otherwise `swap_tensors`, which goes by this count, could free one under the kernels."""
    weight = torch.ones(1, 1)

    @torch.library.custom_op("faults::owners", mutates_args=())
    def owners(x: torch.Tensor) -> torch.Tensor:
        return x * weight._use_count()

    owners.register_fake(lambda x: torch.empty_like(x))
    compiled = firesteel.compile(lambda x, weight: owners(x) @ weight)
    assert warm(compiled, torch.ones(2, 1), weight).eq(2).all()
