"""Logs, `explain`, the trace folder and its report."""

import json
import logging
import random
import re
import shutil
import subprocess
import sys

import firesteel
import pytest
import torch
from firesteel import _logs, _report
from support import SAMPLES, aten_ops, run_script, warm

PROGRAM = """
import torch, firesteel

@firesteel.compile
def step(x, activation):
    y = activation(x).softmax(-1)
    if y.max() > 0:  # <script>alert(1)</script>
        y = y * y
    y.sum().backward()

for activation in (torch.sin, torch.cos):
    for _ in range(3):
        step(torch.randn(4, 8, requires_grad=True), activation)

pick = firesteel.compile(lambda x: x.flatten()[x.flatten() > 0], dynamic=True)
for rows in (2, 3):
    pick(torch.randn(rows, 5))
with torch.autograd.forward_ad.dual_level():
    pick(torch.randn(2, 5))
"""
SAMPLE_TRACE = SAMPLES / "trace-1"


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The log of a run with everything on, and its trace folder."""
    folder = tmp_path_factory.mktemp("traced")
    done = run_script(folder, PROGRAM, FIRESTEEL_LOGS=",".join(_logs.NAMES), FIRESTEEL_TRACE=str(folder / "trace"))
    return done.stderr, folder / "trace"


def test_silent_by_default(tmp_path):
    done = run_script(tmp_path, PROGRAM)
    assert done.stdout == done.stderr == ""


def test_every_log_appears_under_its_name(traced):
    for_gpus = ["triton_code", "cudagraphs", "cudagraph_static_inputs"]
    assert [name for name in _logs.NAMES if f"[{name}]" not in traced[0]] == for_gpus
    assert all(word in traced[0] for word in ("requires_grad", "LOAD_FAST", "softmax"))


def test_dynamic_names_the_free_sizes(traced):
    assert re.search(r"\[dynamic\] \[\d+\] s0 = x.size\(0\), which was \d", traced[0])


@pytest.mark.skipif(firesteel._core.instruction_set() == "portable", reason="there is no machine code")
def test_kernel_code_is_disassembled(traced):
    instructions = re.findall(r"\[kernel_code\] \[\d+\] +[0-9a-f]+  (\S+)", traced[0])
    assert "ret" in instructions and {"vmulps", "fmul"} & set(instructions) and "(bad)" not in instructions


def test_any_setting_of_logs_is_taken_or_refused_with_its_cause(monkeypatch, pytestconfig):
    rng, taken = random.Random(0), 0
    scraps = [*"+-, \t\n.=é\udcff", "", "++", "+-", "help", "all", "torch.fx", "GRAPH", "graph_brakes"]
    try:
        for _ in range(100_000 if pytestconfig.getoption("long") else 500):
            items = [rng.choice(["", "", "+", "-", " "]) + rng.choice(_logs.NAMES) for _ in range(rng.randrange(4))]
            noise = "".join(rng.choices(scraps, k=rng.randrange(4)))
            variable = rng.choice(["FIRESTEEL_LOGS", "TORCH_LOGS"])
            with monkeypatch.context() as patch:
                patch.setenv(variable, ",".join([*items, noise]))
                try:
                    _logs.enable_from_environment()
                except ValueError as error:
                    assert variable == "FIRESTEEL_LOGS" and noise and re.match("unknown log|Logs, as", str(error))
                    continue
            taken += 1
            if items and items[-1].strip("+ ") in _logs.ARTIFACTS and "-" not in "".join(items):
                assert _logs.is_on(items[-1].strip("+ "))
            assert not items or items[-1][0] != "-" or not _logs.is_on(items[-1][1:])
    finally:
        firesteel.set_logs()
    assert taken > 250


def test_torch_logs_name_things_as_the_user_wrote_them(tmp_path):
    log = run_script(tmp_path, PROGRAM, TORCH_LOGS="recompiles,graph_breaks,+distributed").stderr
    assert re.search(r"\[recompiles\] \[\d+\] .*activation was torch.sin, is torch.cos", log)
    assert "if y.max() > 0:" in log and "script.py:7" in log and "[graph]" not in log


def test_levels_of_a_stage():
    def names(**levels):
        handler, seen = logging.Handler(), set()
        handler.emit = lambda record: seen.add(record.name.removeprefix("firesteel."))
        logging.getLogger("firesteel").addHandler(handler)
        firesteel.reset()
        firesteel.set_logs(**levels)
        try:
            warm(firesteel.compile(lambda x: x.sin()), torch.randn(3))
        finally:
            firesteel.set_logs()
            logging.getLogger("firesteel").removeHandler(handler)
        return seen

    assert names() == set() and names(dynamo=logging.INFO) == {"dynamo"}
    verbose = names(dynamo=logging.DEBUG, guards=logging.ERROR)
    assert {"dynamo", "graph"} <= verbose and not verbose & {"guards", "schedule"}


def test_misspelt_log_name_suggests_the_right_one():
    with pytest.raises(ValueError, match="did you mean 'graph_breaks'"):
        firesteel.set_logs(graph_brakes=True)


def test_explain_gives_data_and_text():
    def f(x):
        y = x.exp().sum(-1)
        return y[y > 1].cos() if y.sum() > 0 else y

    explanation = firesteel.explain(f)(torch.randn(3, 5))
    assert len(explanation.graphs) == 2 and len(explanation.graph_breaks) == len(explanation.opaque_calls) == 1
    assert "exp" in explanation.kernels[0].name and explanation.kernels[0].file == __file__
    assert "if y.sum() > 0" in str(explanation)


def test_kernels_of_a_backward_bear_the_line_of_their_forward():
    def f(x, weight):
        product = x @ weight
        return torch.autograd.grad(product.square().sum(), x)

    steps = firesteel.explain(f)(torch.randn(3, 5, requires_grad=True), torch.randn(5, 5)).steps
    assert [step.line - f.__code__.co_firstlineno for step in steps if "mm" in step.name] == [1, 1]


def test_profiler_sees_kernels_by_name():
    compiled, x = firesteel.compile(lambda x: x.exp().sum(-1)), torch.randn(3, 50)
    warm(compiled, x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert "firesteel::fused_exp_sum" in {event.name for event in profile.events()}
    assert "exp" not in aten_ops(compiled, x)


def test_timeline_has_every_phase_under_a_compile_id(traced):
    events = json.loads((traced[1] / "timeline.json").read_text())["traceEvents"]
    assert {event["cat"] for event in events} == set(_logs.STAGES)
    assert all(event["args"]["compile_id"] > 0 for event in events)
    assert {event["cat"] for event in events if event["args"]["nodes"] > 0} == set(_logs.STAGES)


def test_every_kernel_of_a_trace_has_a_source_line(traced):
    programs = json.loads((traced[1] / "artifacts.json").read_text())["programs"]
    assert all(step["line"] > 0 for program in programs for step in program["steps"])


def test_report_shows_source_as_text(traced, tmp_path):
    subprocess.run([sys.executable, "-m", "firesteel", "report", traced[1], "-o", tmp_path / "page.html"], check=True)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "y.max()" in page and "&lt;script&gt;" in page and "<script" not in page and "<svg" in page


@pytest.mark.parametrize("version", [1, 2])
def test_trace_of_each_format_opens(version):
    page = _report.render(SAMPLE_TRACE.with_name(f"trace-{version}"))
    assert "activation was torch.sin" in page and "y = y * y" in page and "fused_" in page


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(None, "holds no trace"), ("{", "damaged"), ('{"version": 2}', "damaged"), ('{"version": 99}', "format 99")],
)
def test_bad_trace_is_refused_with_its_cause(tmp_path, text, complaint):
    if text:
        shutil.copy(SAMPLE_TRACE / "timeline.json", tmp_path)
        (tmp_path / "artifacts.json").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        _report.render(tmp_path)


def test_explain_prints_a_summary():
    blocks = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(50))
    explanation = firesteel.explain(torch.nn.Sequential(*blocks))(torch.randn(4, 8))
    assert len(explanation.steps) >= 50 and len(str(explanation).splitlines()) < 20
