"""Compiled code beside other threads and across `fork`. `cases/threads.py` compares shared state with eager's."""

import concurrent.futures
import os
import threading

import firesteel
import pytest
import torch
from support import count, run_script
from torch import nn

THREADS = 8


def in_threads(work):
    barrier = threading.Barrier(THREADS)

    def start(index):
        barrier.wait()
        return work(index)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


def test_threads_that_start_cold_share_a_recording():
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(30)]).requires_grad_(False)
    x, compiled = torch.randn(64, 64), firesteel.compile(model)
    for results in in_threads(lambda _: [compiled(x) for _ in range(3)]):
        torch.testing.assert_close(results, [model(x)] * 3)
    compiled(x)
    assert count("captures") == 1 and count("compiled_runs") > 0


def test_no_random_number_is_handed_out_twice_around_bad_indices():
    compiled = firesteel.compile(lambda index: (numbers := torch.rand(4, dtype=torch.float64)) + 0 * numbers[index])

    def work(_):
        drawn = []
        for call in range(200):
            try:
                drawn += compiled(torch.tensor([9 * (call % 5 == 4)])).tolist()
            except IndexError:
                pass
        return drawn

    drawn = [number for numbers in in_threads(work) for number in numbers]
    assert len(set(drawn)) == len(drawn) == THREADS * 160 * 4 and count("compiled_runs") > 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_child_that_is_forked_while_another_thread_compiles_does_not_hang(tmp_path):
    run_script(
        tmp_path,
        """
import os, signal, threading, torch, firesteel

torch.set_num_threads(1)
x, stop = torch.ones(8), threading.Event()

def compile_for_ever():
    while not stop.is_set():
        firesteel.reset()
        compiled = firesteel.compile(lambda x: (x * 2).sin().sum())
        for _ in range(3):
            compiled(x)

thread = threading.Thread(target=compile_for_ever)
thread.start()
try:
    for _ in range(30):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            compiled = firesteel.compile(lambda x: (x + 1).sum())
            os._exit(int([compiled(x).item() for _ in range(3)] != [16] * 3))
        assert os.waitpid(child, 0)[1] == 0
finally:
    stop.set()
""",
    )


@pytest.mark.parametrize("env", [{}, {"OMP_THREAD_LIMIT": "2"}, {"OMP_WAIT_POLICY": "PASSIVE"}], ids=str)
def test_steps_that_share_their_threads_survive_an_error_and_a_change_of_count(tmp_path, env):
    run_script(
        tmp_path,
        """
import pytest, torch, firesteel

def fn(x, index):
    for turn in range(8):
        x = (x[index] if turn == 5 else x).softmax(turn % 2) * 500
    return x

x, index, compiled = torch.randn(512, 512).double() / 100, torch.randperm(512), firesteel.compile(fn, fullgraph=True)
want = fn(x, index)
for threads in [4, 4, 4, 1, 7, 2]:
    torch.set_num_threads(threads)
    before = firesteel.counters()["compiled_runs"]
    torch.testing.assert_close(compiled(x, index), want)
    runs = firesteel.counters()["compiled_runs"] - before
    if runs:
        with pytest.raises(IndexError):
            compiled(x, index + 1)
assert runs == 1 and firesteel.counters()["fallbacks"] == 0
""",
        **env,
    )


def test_the_finalizer_of_a_saved_tensor_can_use_threads(tmp_path):
    run_script(
        tmp_path,
        """
import weakref, torch, firesteel

def fn(x, y):
    for turn in range(8):
        x = (x * y if turn == 3 else x).softmax(turn % 2) * 200
    return x

torch.set_num_threads(2)
x, compiled, square = torch.randn(256, 256, requires_grad=True), firesteel.compile(fn), torch.randn(600, 600)
solve = lambda: torch.linalg.solve(square + 50 * torch.eye(600), square)
solutions = []
for _ in range(4):
    array = torch.randn(256, 256).numpy()
    weakref.finalize(array, lambda: solutions.append(solve()))
    loss = compiled(x, torch.from_numpy(array)).sum()
    del array
    loss.backward()
torch.testing.assert_close(solutions, [solve()] * 4)
assert firesteel.counters()["compiled_runs"] > 0 and firesteel.counters()["fallbacks"] == 0
""",
    )
