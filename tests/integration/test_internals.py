"""How PyTorch's internals are reached: directly where that works, and else in slower ways with the same results."""

from firesteel import _doctor
from support import ROOT, needs_torch, run_script

# Between them, they depend on every fact that has a slower way.
DEPENDENT = (
    "tests/capture/test_eager_calls.py",
    "tests/autograd/test_functions_and_hooks.py",
    "tests/lowering/test_lowering.py",
)


@needs_torch("2.16", "some settings have no getter")
def test_every_internal_of_a_tested_torch_is_read_directly():
    assert _doctor.findings()["torch's internals"] == "all read directly"


@needs_torch("2.14", "a tensor has no public way to its Python object")
def test_slower_ways_are_reported_and_give_the_same_results(tmp_path):
    script = f"""
import sys, pytest
from firesteel import _doctor
print(_doctor.findings()["torch's internals"])
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--tb=line", *{[str(ROOT / path) for path in DEPENDENT]!a}]))
"""
    report = run_script(tmp_path, script, FIRESTEEL_DIRECT_ACCESS="0").stdout.splitlines()[0]
    facts = "the thread's dispatch keys", "a tensor's version", "_get_mkldnn_enabled", "the random generator's state"
    assert report.startswith("found in a slower way: ") and all(fact in report for fact in facts)


@needs_torch("2.14", "a tensor has no public way to its Python object")
def test_slower_ways_let_a_runaway_recursion_raise(tmp_path):
    script = """
import torch, firesteel
compiled, x = firesteel.compile(lambda x: x * 2 + 1), torch.ones(3)
def runaway():
    compiled(x)
    runaway()
try:
    runaway()
except RecursionError:
    print(compiled(x).tolist())
"""
    assert run_script(tmp_path, script, FIRESTEEL_DIRECT_ACCESS="0").stdout.strip() == "[3.0, 3.0, 3.0]"
