"""`mode="reduce-overhead"`."""

import gc

import firesteel
import pytest
import torch
import torch.nn.functional as F
from firesteel import _logs
from on_device import assert_close, once_compiled, randn
from torch import nn

compile = firesteel.compile(mode="reduce-overhead")


@pytest.fixture
def log():
    entries = []
    with _logs.listening({"cudagraphs", "cudagraph_static_inputs", "emit"}, entries.append):
        yield entries


def said(log, name):
    return [entry.message for entry in log if entry.name == name]


@torch.no_grad()
def test_replays_leave_earlier_results_alone(device, launches, replays, log):
    net = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3)).to(device)
    compiled, inputs = compile(net), [randn(device, 4, 6) for _ in range(9)]
    batches = iter(inputs)
    once_compiled(lambda: compiled(next(batches)), calls=5)
    launches.clear(), replays.clear()
    assert_close([compiled(x) for x in batches], [net(x) for x in inputs[5:]])
    assert (len(launches), len(replays)) == (0, 4)
    assert said(log, "cudagraph_static_inputs") == ["static: [1, 2, 3, 4], copied: [0]"]
    phases = {entry.fields["phase"]: entry.compile_id for entry in log if "phase" in entry.fields}
    assert phases["warm up for a CUDA graph"] == phases["record a CUDA graph"] == phases["write Triton source"] > 0


def test_each_size_has_its_graph(device, replays, log):
    compiled = firesteel.compile(lambda x: (x * 2).sum(0), mode="reduce-overhead", dynamic=True)
    inputs = [randn(device, rows, 7) for rows in (3, 5)]
    assert_close(once_compiled(lambda: [compiled(x) for x in inputs], calls=5), [(x * 2).sum(0) for x in inputs])
    assert sum("recording" in message for message in said(log, "cudagraphs")) == 2 and replays


def test_writes_reach_static_inputs_and_ones_that_move(device, replays, log):
    @compile
    def accumulate(total, x, gain):
        total.add_(x * gain)

    x, totals = torch.ones(5, device=device), [torch.zeros(5, device=device) for _ in range(3)]
    for call, which in enumerate([0] * 7 + [1, 2, 0, 1]):
        accumulate(totals[which], x, call + 0.5)
        firesteel.wait_for_kernels()
    assert [total[0].item() for total in totals] == [24.5 + 9.5, 7.5 + 10.5, 8.5]
    assert len(said(log, "cudagraph_static_inputs")) >= 2 and len(replays) >= 4


def test_two_forwards_before_their_backwards(device, replays):
    def fn(x, w):
        return F.dropout((x @ w).tanh(), 0.3).square().sum()

    def step(fn):
        torch.manual_seed(2)
        losses = [fn(x, w) for x in inputs]
        return losses, [torch.autograd.grad(loss, w) for loss in losses]

    inputs, w = [randn(device, 4, 6) for _ in range(2)], nn.Parameter(randn(device, 6, 6))
    compiled = compile(fn)
    once_compiled(step, compiled, calls=5)
    replays.clear()
    assert_close(step(compiled), step(fn))
    assert len(replays) == 4


def test_it_says_why_there_is_no_graph(device, launches, replays, caplog):
    def fn(x):
        return torch.linalg.matrix_exp(x.sin()) + 1

    x = randn(device, 3, 3)
    assert_close(once_compiled(compile(fn), x, calls=5), fn(x))
    assert launches and not replays and "matrix_exp may wait for the device" in caplog.text


def test_a_failed_capture_is_followed_by_ordinary_runs(device, controls, replays, caplog):
    controls.state.fails_capture = True
    x, stream = torch.zeros(3, device=device), torch.get_device_module(device).current_stream()
    once_compiled(compile(lambda x: x.add_(1)), x, calls=6)
    assert x.tolist() == [6] * 3 and not replays and caplog.text.count("the capture failed") == 1
    assert torch.get_device_module(device).current_stream() == stream


def test_a_graph_outlives_the_others_of_its_stream(device, replays):
    kept, dropped = compile(lambda x, w: (x @ w).relu()), compile(lambda x, w: (x @ w).tanh())
    x, w = randn(device, 64, 64), randn(device, 64, 64)
    once_compiled(kept, x, w, calls=5)
    for other in x, x.clone():  # The static input moves, so the first recording is dropped.
        once_compiled(dropped, other, w, calls=5)
    gc.collect()
    replays.clear()
    assert_close(kept(x, w), (x @ w).relu())
    assert replays


def test_recording_neither_waits_nor_empties_the_cache(device, replays, monkeypatch):
    for name in "synchronize", "empty_cache", "graph":
        monkeypatch.setattr(torch.get_device_module(device), name, None, raising=False)
    once_compiled(compile(lambda x: x + 1), randn(device, 3), calls=5)
    assert replays


def test_a_backward_is_recorded_again_when_tf32_is_switched(device, log):
    def step(precision):
        loss = compiled(x)
        before, matmul.fp32_precision = matmul.fp32_precision, precision
        try:
            torch.autograd.grad(loss, x)
        finally:
            matmul.fp32_precision = before

    matmul = torch.backends.cuda.matmul
    compiled, x, recordings = compile(lambda x: (x @ x).sum()), nn.Parameter(randn(device, 8, 8)), []
    for precision in "ieee", "tf32", "ieee":
        once_compiled(step, precision, calls=6)
        recordings.append(sum(message.startswith("recording") for message in said(log, "cudagraphs")))
    assert recordings[0] < recordings[1] == recordings[2]


def test_a_users_own_capture_replays_eagers_calls(device, launches):
    api, x, compiled = torch.get_device_module(device), randn(device, 5), compile(lambda x: x.sin() * 2)
    once_compiled(compiled, x)
    launches.clear()
    graph = api.CUDAGraph()
    api.synchronize()
    with api.stream(api.Stream()):
        graph.capture_begin()
        y = compiled(x)
        graph.capture_end()
    x.add_(1)
    graph.replay()
    assert_close(y, x.sin() * 2)
    assert not launches
