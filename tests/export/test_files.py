"""The file of an exported model, and the runtime that loads it without PyTorch."""

import concurrent.futures
import os
import subprocess
import sys

import firesteel
import firesteel_runtime
import numpy
import pytest
import safetensors.torch
import torch
from firesteel._export import trees
from fuzz import model_fuzzer
from support import SAMPLES, assert_same, run_script, small_net
from support.models import Sample, export_sample, join_file, split_file, with_checksum

SAMPLE = SAMPLES / "model_v1.firesteel"


@pytest.mark.parametrize("sizes", [(1, 1), (1, 9), (4, 1), (3, 40)])
def test_the_sample_of_version_1_gives_eagers_answers(sizes):
    ids = torch.randint(11, sizes)
    with torch.no_grad():
        assert_same(trees.leaves(firesteel.load(SAMPLE)(ids)), trees.leaves(Sample()(ids)), 1e-4, 1e-4)


def test_it_is_a_safetensors_file_with_tied_weights_once(tmp_path):
    path = tmp_path / "modèle à l'essai.firesteel"
    export_sample().save(path)
    weights, own = safetensors.torch.load_file(path), Sample().state_dict()
    assert set(weights) == set(own) - {"head.weight"} and all(own[name].equal(it) for name, it in weights.items())
    assert firesteel.load(str(path))(torch.tensor([[1]]))["logits"].shape == (1, 1, 11)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nothing replace a mapped file")
def test_saving_replaces_the_file_and_leaves_loaded_models_alone(tmp_path):
    path, x = tmp_path / "net.firesteel", torch.ones(5)
    first, second = (firesteel.export(small_net(), (x,)) for _ in range(2))
    first.save(path)
    path.chmod(0o640)
    loaded = firesteel.load(path)
    second.save(path)
    assert loaded(x).equal(first(x)) and firesteel.load(path)(x).equal(second(x))
    assert path.stat().st_mode & 0o777 == 0o640
    (tmp_path / "folder").mkdir()
    for bad in tmp_path / "missing" / "net", tmp_path / "folder":
        with pytest.raises(OSError, match=bad.name):
            first.save(bad)
    assert sorted(os.listdir(tmp_path)) == ["folder", "net.firesteel"]


def with_graph(old, new):
    def edit(contents):
        header, weights = split_file(contents)
        variant = header["__metadata__"]["model"]["variants"][0]
        assert old in variant["graph"]
        variant["graph"] = variant["graph"].replace(old, new)
        return join_file(header, weights)

    return edit


DAMAGE = {
    "empty": (lambda it: b"", "not an exported Firesteel model"),
    "other safetensors": (lambda it: safetensors.torch.save({"x": torch.ones(1)}), "not an exported Firesteel model"),
    "cut in the header": (lambda it: it[:55], "damaged or cut short"),
    "cut in the weights": (lambda it: it[:-1], "damaged or cut short"),
    "one bit of a weight": (lambda it: it[:-9] + bytes([it[-9] ^ 1]) + it[-8:], "damaged or cut short"),
    "newer": (lambda it: with_checksum(it.replace(b'"firesteel":"1"', b'"firesteel":"2"')), "version 2 .* newer"),
    "larger weight": (with_graph("f32[11, 8] = input", "f32[12, 8] = input"), "not a valid model"),
    "unknown operator": (with_graph("aten::cumsum", "aten::system"), "aten::system has no kernel"),
    "huge tensor": (with_graph("return", "big: f32[99999999999] = empty()\nreturn"), "over 2.36 elements"),
    "deep nesting": (with_graph("input()", "input(" + "[" * 10000), "nested too deeply"),
}


@pytest.mark.parametrize("damage, message", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_refused_by_name(tmp_path, damage, message):
    path = tmp_path / "bad.firesteel"
    path.write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(ValueError, match=f"bad.firesteel .*{message}"):
        firesteel_runtime.load(path)


def forged(tmp_path, lines):
    """A model of `x: f32[n]` and `i: i64[2]`, with a right checksum and any graph."""
    path, sizes = tmp_path / "forged.firesteel", ({0: torch.export.Dim("n", min=2)}, None)
    firesteel.export(lambda x, i: x[i], (torch.ones(8), torch.tensor([0, 1])), dynamic_shapes=sizes).save(path)
    header, weights = split_file(path.read_bytes())
    graph = f"symbols s0=8\nx: f32[s0] = input()\ni: i64[2] = input()\n{lines}\nreturn y"
    variant = {"graph": graph, "sources": [{"input": 0}, {"input": 1}], "symbols": [[0, 0]]}
    header["__metadata__"]["model"]["variants"] = [variant]
    path.write_bytes(join_file(header, weights))
    return firesteel_runtime.load(path)


def test_an_index_that_the_file_does_not_check_stays_in_its_array(tmp_path):
    model = forged(tmp_path, "y: f32[2] = gather<index 0>(x, i)")
    assert model(numpy.arange(5, dtype="f"), numpy.array([-(2**40), 2**40])).tolist() == [0, 4]


@pytest.mark.parametrize(
    "lines",
    [
        "w: f32[8] = view(x)\ny: f32[8] = neg(w)",
        "y: f32[8] = neg(x)",
        "a: f32[1, s0] = view(x)\nb: f32[8, 1]{0, 0} = view(x)\ny: f32[1, 1] = aten::mm(a, b)",
    ],
    ids=["view", "elementwise", "product"],
)
def test_a_graph_that_is_right_only_at_its_example_is_refused_at_other_sizes(tmp_path, lines):
    model, i = forged(tmp_path, lines), numpy.zeros(2, "int64")
    assert numpy.abs(model(numpy.ones(8, "f"), i)).sum() == 8
    with pytest.raises(ValueError, match="forged.firesteel is not a valid model"):
        model(numpy.ones(3, "f"), i)


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer caps memory with setrlimit")
def test_damaged_graphs_neither_crash_nor_hang():
    failures, finished = model_fuzzer.run(range(1000))
    assert failures == [] and finished > 200


def test_bad_inputs_are_named_and_the_next_call_works():
    model, ids = firesteel_runtime.load(SAMPLE), numpy.ones((2, 3), "int64")
    for bad, error, message in [
        (ids.astype("int32"), TypeError, "ids must be int64, not int32"),
        (ids.astype(object), TypeError, "ids is object"),
        (ids.tolist(), TypeError, "ids must be a NumPy array, not list"),
        (ids[0], ValueError, r"ids must have the sizes \[batch, length\], not \[3\]"),
        (ids[:0], ValueError, "batch is at least 1"),
        (numpy.ones((1, 41), "int64"), ValueError, "length is at most 40"),
        (ids * 11, IndexError, "out of range"),
    ]:
        with pytest.raises(error, match=message):
            model(bad)
    assert model(ids)["more"][1][1] == 12
    with pytest.raises(FileNotFoundError, match="nowhere"):
        firesteel_runtime.load("nowhere")
    with pytest.raises(ValueError, match="threads"):
        firesteel_runtime.load(SAMPLE, threads=0)


def test_arrays_may_have_any_layout_and_byte_order():
    model, ids = firesteel_runtime.load(SAMPLE), numpy.arange(10).reshape(2, 5)
    want = model(ids)["logits"]
    for same in numpy.asfortranarray(ids), ids.astype(">i8"), ids[:, ::-1].copy()[:, ::-1]:
        assert numpy.array_equal(model(same)["logits"], want)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_threads_call_one_model(tmp_path, threads):
    net, path = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()), tmp_path / "net.firesteel"
    firesteel.export(net, (torch.ones(2, 256),), dynamic_shapes=({0: torch.export.Dim("batch")},)).save(path)
    model, inputs = firesteel_runtime.load(path, threads=threads), [torch.randn(size, 256) for size in range(1, 97)]
    counting = firesteel_runtime.load(SAMPLE, threads=threads)
    with concurrent.futures.ThreadPoolExecutor(6) as pool, torch.no_grad():
        assert_same([*map(torch.from_numpy, pool.map(model, [x.numpy() for x in inputs]))], list(map(net, inputs)))
        counts = pool.map(lambda ids: counting(ids)["more"][1][0], [numpy.zeros((1, 1), "int64")] * 100)
        assert sorted(counts) == list(range(2, 202, 2))


@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_it_runs_without_pytorch_on_other_instruction_sets(tmp_path, isa):
    ids = torch.randint(11, (3, 9))
    script = f"""
import sys
sys.modules["torch"] = None
import firesteel_runtime, numpy
got = firesteel_runtime.load({str(SAMPLE)!r})(numpy.array({ids.tolist()}))["logits"]
numpy.testing.assert_allclose(got, {Sample()(ids)["logits"].tolist()}, rtol=1e-4, atol=1e-4)
"""
    run_script(tmp_path, script, FIRESTEEL_ISA=isa)


def test_inspect():
    done = subprocess.run([sys.executable, "-m", "firesteel", "inspect", SAMPLE], capture_output=True, text=True)
    for line in [
        "ids: int64[batch, length]",
        "result['logits']: float32[batch, length, 11]",
        "length: from 1 to 40",
        "aten::convolution: 1",
        "state: 44 bytes in 1 of those tensors",
    ]:
        assert f"  {line}\n" in done.stdout, done.stderr
