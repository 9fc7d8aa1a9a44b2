"""Saved artifacts and the disk cache.

Most tests stand in for a new process by `reset` and by running the program's source again, which makes all its classes
and code anew.
"""

import errno
import hashlib
import json
import os
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import firesteel
import language_programs
import pytest
import torch
from firesteel import _doctor, _logs, _saved
from firesteel._saved import container, folder
from support import ROOT, SAMPLES, count, needs_torch, run_script, warm

SAMPLE = SAMPLES / f"artifact_v{container.VERSION}.firesteel"

SOURCE = """
import abc, collections, enum, torch

class Mode(enum.IntEnum):
    FAST = 1

class Marked(abc.ABC):
    pass

class Base:
    pass

class Scaler(Base):
    gain = 2.0

    def __call__(self, x, shift=1):
        return x * self.gain + shift

Pair = collections.namedtuple("Pair", "first second")
scaler, mode, pair = Scaler(), Mode.FAST, Pair(3, 4)

def program(x):
    y = scaler(x) + sum(k for k in (1, 2)) + int(mode) + pair.first
    y = y + isinstance(scaler, Base) + 2 * isinstance(scaler, Marked) + 4 * callable(pair)
    return {"y": y.sin(), "rest": (y[1:].sum(), x.dtype)}
"""

EDITS = {
    "operator": ("x * self.gain", "x / self.gain"),
    "literal": ("(1, 2)", "(1, 3)"),
    "nested code": ("k for k", "-k for k"),
    "class attribute": ("gain = 2.0", "gain = 2.5"),
    "default": ("shift=1", "shift=2"),
    "base class": ("Scaler(Base)", "Scaler"),
    "enum value": ("FAST = 1", "FAST = 5"),
    "field order": ("first second", "second first"),
    "registration": ("4)\n\n", "4); Marked.register(Scaler)\n\n"),
    "protocol": ("4)\n\n", "4); Pair.__call__ = print\n\n"),
}


def define(source=SOURCE):
    scope = {"__name__": "sample"}
    exec(compile(source, "sample.py", "exec"), scope)
    return scope["program"]


def agree(program, *shapes, **settings):
    compiled = firesteel.compile(program, **settings)
    for shape in shapes or [(5,)] * 3:
        x = torch.randn(shape)
        got, want = compiled(x), program(x)
        if isinstance(want, dict):
            assert got["rest"][1] is want["rest"][1]
            got, want = [(it["y"], it["rest"][0]) for it in (got, want)]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    return compiled


def saved(program=None, *shapes, **settings):
    compiled = agree(program or define(), *shapes, **settings)
    artifact = firesteel.save_cache_artifacts()
    del compiled
    firesteel.reset()
    return artifact and artifact[0]


@pytest.fixture
def log():
    lines = []
    with _logs.listening(["cache"], lambda entry: lines.append(entry.message)):
        yield lines


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "native"])
def test_the_first_call_runs_compiled(backend):
    info = firesteel.load_cache_artifacts(saved(backend=backend))
    agree(define(), backend=backend)
    assert (count("captures"), count("compiled_runs")) == (0, 3)
    assert len(info.precompile_artifacts) == 1 and info.inductor_artifacts == [] and not info.empty()


@pytest.mark.parametrize("edit", EDITS)
def test_changed_source_is_recorded_again(edit, log):
    firesteel.load_cache_artifacts(saved())
    assert SOURCE.count(EDITS[edit][0]) == 1
    agree(define(SOURCE.replace(*EDITS[edit])))
    assert count("captures") == 1 and "Passes over" in log[0]


def test_two_classes_that_look_alike_are_not_taken_for_one():
    source = """
def make():
    class Local:
        pass
    return Local
one = make()
other = make()
def program(x):
    return x + (one is other)
"""
    pair = source, source.replace("other = make()", "other = one")
    for before, after in pair, pair[::-1]:
        firesteel.load_cache_artifacts(saved(define(before)))
        agree(define(after))
        assert count("captures") == 1
        firesteel.reset()


def test_addresses_that_are_only_compared_may_move():
    source = """
class Thing:
    pass
one = Thing()
other = Thing()
known = {id(one): 5}
def program(x):
    return x + len({id(one), id(other)}) + known.get(id(other), 0) + known[id(one)]
"""
    first = define(source)
    artifact = saved(first)
    for later, captures in (source, 0), (source.replace("other = Thing()", "other = one"), 1):
        firesteel.load_cache_artifacts(artifact)
        agree(define(later))
        assert count("captures") == captures
        firesteel.reset()


def test_a_constant_result_is_asked_for_again():
    source = """
import firesteel
@firesteel.assume_constant_result
def factor():
    return 2
def program(x):
    return x * factor()
"""
    artifact = saved(define(source))
    for later, captures in (source, 0), (source.replace("return 2", "return 3"), 1):
        firesteel.load_cache_artifacts(artifact)
        agree(define(later))
        assert count("captures") == captures
        firesteel.reset()


@pytest.mark.parametrize("settings", [{"fullgraph": True}, {"dynamic": True}, {"backend": "eager"}])
def test_other_settings_are_recorded_again(settings):
    firesteel.load_cache_artifacts(saved())
    agree(define(), **settings)
    assert count("captures") == 1


def test_other_tensors_and_modes_are_recorded_again():
    firesteel.load_cache_artifacts(saved())
    agree(define(), (6,))
    with torch.no_grad():
        agree(define())
    assert count("captures") == 2


def test_free_sizes_and_graph_breaks_are_restored():
    source = """
def program(x):
    for turn in range(2):
        x = x.cos() if x.sum() > 0 else x[: len(x) // 2 + 1].repeat(2)
    return x
"""
    shapes = [(3 + size,) for size in range(12)]
    torch.manual_seed(0)
    firesteel.load_cache_artifacts(saved(define(source), *shapes, backend="eager"))
    torch.manual_seed(0)
    with firesteel.set_stance("eager_on_recompile"):
        agree(define(source), *shapes, backend="eager")
    assert count("captures") == 0 and count("compiled_runs") >= 2 * len(shapes)


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.filterwarnings("ignore:Firesteel has compiled")
def test_restored_python_does_what_python_does(interrupted):
    recorded = again = 0
    for name in list(language_programs.PROGRAMS)[interrupted::4]:
        alive = []

        def compile(function):
            alive.append(firesteel.compile(function, backend="eager"))
            return alive[-1]

        _, want = language_programs.run(name, compile, interrupted)
        artifact, recorded = firesteel.save_cache_artifacts(), recorded + count("captures")
        firesteel.reset()
        if artifact:
            firesteel.load_cache_artifacts(artifact[0])
        assert language_programs.run(name, compile, interrupted)[1] == want, name
        assert count("fallbacks") == 0
        again += count("captures")
        firesteel.reset()
    assert again < recorded / 3


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return opaque(x)", "whose code has no guard"),
        ("return x + len([name for name in {'a', 'b'} | {'c'}][0])", "order of a set"),
        ("return x + hash('a') % 7", "a hash"),
        ("return x + id(opaque) % 7", "address"),
        ("return x + table()", "more than plain values"),
    ],
)
def test_what_cannot_be_saved_is_left_out_with_a_reason(body, reason, log):
    source = f"""
import firesteel, torch
opaque = firesteel.allow_in_graph(lambda x: x + 1)
table = firesteel.assume_constant_result(lambda: torch.ones(5))
def program(x):
    {body}
"""
    kept = agree(define()), agree(define(source))
    _, info = firesteel.save_cache_artifacts()
    assert len(kept) == count("captures") == 2 and len(info.precompile_artifacts) == 1
    assert len(log) == 1 and "Does not save" in log[0] and reason in log[0]


def test_there_is_nothing_to_save_at_first_and_after_a_reset():
    assert firesteel.save_cache_artifacts() is None
    firesteel.load_cache_artifacts(saved())
    firesteel.reset()
    assert firesteel.save_cache_artifacts() is None


def test_saving_what_was_loaded_gives_the_same_bytes():
    artifact = saved()
    firesteel.load_cache_artifacts(artifact)
    firesteel.load_cache_artifacts(bytearray(artifact))
    agree(define())
    assert firesteel.save_cache_artifacts()[0] == artifact


@pytest.mark.parametrize(
    "part", ["torch.__version__", "platform.python_version", "platform.machine", "firesteel._core.instruction_set"]
)
def test_another_environment_is_passed_over(part, monkeypatch, log):
    artifact = saved()
    monkeypatch.setattr(part, "other" if part.endswith("__") else lambda: "other")
    assert firesteel.load_cache_artifacts(artifact) is None and "other" in log[0]
    agree(define())
    assert count("captures") == 1


def test_another_version_of_the_format_is_passed_over(monkeypatch):
    artifact = saved()
    monkeypatch.setattr(container, "VERSION", container.VERSION + 1)
    assert firesteel.load_cache_artifacts(artifact) is None


@pytest.mark.parametrize("version", range(1, container.VERSION))
def test_an_artifact_of_an_earlier_format_is_a_miss(version):
    assert firesteel.load_cache_artifacts(SAMPLE.with_stem(f"artifact_v{version}").read_bytes()) is None
    agree(define())
    assert count("captures") == 1


def test_the_sample_is_in_this_version_of_the_format(tmp_path):
    """If this fails, raise `container.VERSION`, and write a new sample by `python tests/capture/test_saved.py`."""
    (record,) = container.unpack(SAMPLE.read_bytes())
    assert record.key.startswith("program:") and json.loads(record.table)
    if not all(part in record.environment for part in _saved.environment().split(", ")[1:3]):
        pytest.skip("the sample's guards are for the bytecode and classes of another Python or PyTorch")
    # In a new process, like the one that wrote it. Other tests leave PyTorch patched, which guards notice.
    folders = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    run_script(tmp_path, "import test_saved; test_saved.use_the_sample()", PYTHONPATH=folders)


def use_the_sample():
    (record,) = container.unpack(SAMPLE.read_bytes())
    firesteel.load_cache_artifacts(container.pack([record._replace(environment=_saved.environment())]))
    agree(define())
    assert (count("captures"), count("compiled_runs")) == (0, 3)


def test_damaged_artifacts_are_refused():
    artifact = saved(lambda x: x.sin() + 1)
    middle = len(artifact) // 2
    flipped = artifact[:middle] + bytes([artifact[middle] ^ 1]) + artifact[middle + 1 :]
    for damaged in (b"", container.MAGIC, artifact[:middle], artifact + b"\0", flipped):
        with pytest.raises(ValueError, match="artifact"):
            firesteel.load_cache_artifacts(damaged)
    with pytest.raises(TypeError, match="bytes"):
        firesteel.load_cache_artifacts((artifact, None))


def test_the_size_limit_holds_both_ways(monkeypatch, log):
    artifact = saved()
    monkeypatch.setattr(container, "SIZE_LIMIT", len(artifact) - 1)
    with pytest.raises(ValueError, match="at most"):
        firesteel.load_cache_artifacts(artifact)
    assert saved() is None and "too large" in log[-1]


def mutate(data, chance):
    data, at = bytearray(data), chance.randrange(len(data))
    match chance.randrange(6):
        case 0:
            data[at] ^= 1 << chance.randrange(8)
        case 1:
            data[at] = chance.choice(b"\x00\x01\x02\x03\x7f\x80\xff0[]")
        case 2:
            data[at] = (data[at] + chance.choice((1, -1))) % 256
        case 3:
            del data[at : at + chance.choice((1, 2, 16, len(data)))]
        case 4:
            data[at:at] = chance.randbytes(chance.randint(1, 9))
        case 5:
            start = chance.randrange(len(data))
            data[at : at + 8] = data[start : start + 8]
    return bytes(data)


def test_mutations_under_a_repaired_checksum_are_refused_or_harmless():
    artifact, chance, refused = saved(backend="eager"), random.Random(0), 0
    content = artifact[len(container.MAGIC) + 32 :]
    for turn in range(1000):
        # Half of them go to the version and the lengths.
        reach = len(content) if turn % 2 else 48
        mutant = mutate(content[:reach], chance) + content[reach:]
        try:
            firesteel.load_cache_artifacts(container.MAGIC + hashlib.sha256(mutant).digest() + mutant)
        except ValueError as error:
            refused += "artifact" in str(error)
            continue
        agree(define(), (5,), backend="eager")
        assert count("fallbacks") == 0
        firesteel.reset()
    assert 800 < refused < 1000


@pytest.mark.parametrize("field", ["table", "recording"])
def test_forged_records_crash_nothing(field, log):
    """With every checksum repaired, a mutant can be a sound recording of another program, whose answer is its own."""
    (record,), chance = container.unpack(saved(backend="eager")), random.Random(1)
    program, x, turns = define(), torch.randn(5), int(os.environ.get("FIRESTEEL_FUZZ_TURNS", 500))
    for _ in range(turns):
        firesteel.reset()
        forged = record._replace(**{field: mutate(getattr(record, field), chance)})
        firesteel.load_cache_artifacts(container.pack([forged]))
        try:
            result = firesteel.compile(program, backend="eager")(x)
        except Exception:
            assert count("captures") == 0
        else:
            if count("captures"):
                assert torch.equal(result["y"], program(x)["y"])
        assert count("fallbacks") == 0
    assert sum("Passes over" in line for line in log) > turns / 2


@pytest.mark.parametrize(
    ("callee", "reason"),
    [([os.name, "getcwd"], "it calls"), (["builtins", "eval"], "it calls"), (["this", "s"], "cannot be found")],
)
def test_a_record_cannot_choose_what_is_called_or_imported(callee, reason, log):
    source = "def program(x): return x + 1"
    (record,) = container.unpack(saved(define(source)))
    rows = json.loads(record.table)
    (row,) = (row for row in rows if row[:3] == ["builtin", "_operator", "add"])
    row[1:3] = callee
    firesteel.load_cache_artifacts(container.pack([record._replace(table=json.dumps(rows).encode())]))
    agree(define(source))
    assert count("captures") == 1 and reason in log[0] and "this" not in sys.modules


def test_the_folder_serves_the_next_run(cache):
    agree(define())
    assert not cache.exists(), "nothing is written while the program runs"
    firesteel.reset()
    saved()
    (file,) = cache.glob("*/*")
    assert firesteel.load_cache_artifacts(file.read_bytes())
    firesteel.reset()
    saved()
    assert list(cache.glob("*/*")) == [file] and "writable, with 1 recordings" in _doctor.findings()["cache"]
    agree(define())
    assert count("captures") == 0


def test_a_place_keeps_its_newest_files(cache, monkeypatch):
    monkeypatch.setattr(folder, "FILES_PER_PLACE", 3)
    for size in range(2, 7):
        saved(None, (size,))
    assert len(list(cache.glob("*/*"))) == 3
    for size, captures in (6, 0), (4, 0), (3, 1):
        agree(define(), (size,))
        assert count("captures") == captures


def test_the_folder_drops_its_oldest_places_to_keep_its_limit(cache, monkeypatch):
    def record(number):
        firesteel.reset()
        agree(define(f"def edit{number}(x):\n    return x * {number}\nprogram = edit{number}"))
        captures = count("captures")
        firesteel.save_cache_artifacts()
        return captures

    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "0.04")
    cache.mkdir(exist_ok=True)
    (cache / "notes.txt").write_text("not ours")
    assert [record(number) for number in (0, 1, 2, 0, 3, 0, 4, 0, 5, 0, 1)] == [1, 1, 1, 0, 1, 0, 1, 0, 1, 0, 1]
    assert len(list(cache.glob("*/"))) <= 4 and (cache / "notes.txt").exists()


def break_files(cache, monkeypatch):
    saved(), saved(None, (6,))
    for file in cache.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-1])


def put_a_file_there(cache, monkeypatch):
    cache.write_text("no folder")


def failing(number):
    def arrange(cache, monkeypatch):
        def write_bytes(path, data):
            path.write_text("part")
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(Path, "write_bytes", write_bytes)

    return arrange


@pytest.mark.parametrize("trouble", [break_files, put_a_file_there, failing(errno.ENOSPC), failing(errno.EROFS)])
def test_a_troubled_folder_costs_one_warning(trouble, cache, monkeypatch):
    trouble(cache, monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert saved() and saved(lambda x: x * 2)
    assert len(caught) == 1 and str(cache) in str(caught[0].message)
    assert all(container.unpack(file.read_bytes()) for file in cache.glob("*/*"))


def test_writers_and_readers_can_share_a_folder(cache, monkeypatch):
    monkeypatch.setattr(folder, "FILES_PER_PLACE", 2)
    records = [container.Record("here", "key", b"[]", bytes([number]) * 50_000) for number in range(5)]

    def work(turn):
        folder.write([records[turn % 5]])
        return list(folder.read(lambda: "here", "key"))

    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(6) as pool:
        found = [record for read in pool.map(work, range(300)) for record in read]
    assert found and set(found) <= set(records) and cache not in folder._warned_of


def test_install_routes_pytorchs_functions(monkeypatch):
    for name in firesteel._install.CONTROLS:
        monkeypatch.setattr(torch.compiler, name, getattr(torch.compiler, name, None), raising=False)
    monkeypatch.setattr(torch, "compile", torch.compile)
    firesteel.install()
    warm(torch.compile(lambda x: x + 1), torch.ones(2))
    artifact, info = torch.compiler.save_cache_artifacts()
    assert torch.compiler.load_cache_artifacts(artifact) == info and artifact.startswith(container.MAGIC)


def test_saved_artifacts_spare_a_new_process_the_capture(tmp_path):
    source = """
import os, pathlib, torch, firesteel
saved = pathlib.Path(os.environ["SAVED"])
if saved.exists():
    firesteel.load_cache_artifacts(saved.read_bytes())
for activation in os.environ["ACT"].split():
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), getattr(torch.nn, activation)())
    compiled, x = firesteel.compile(net), torch.randn(2, 4)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), net(x))
    print(firesteel.counters()["captures"])
saved.write_bytes(firesteel.save_cache_artifacts()[0])
"""
    runs = [run_script(tmp_path, source, SAVED=str(tmp_path / "saved"), ACT=act) for act in ("GELU", "GELU SiLU")]
    assert [done.stdout.split() for done in runs] == [["1"], ["0", "1"]]


@needs_torch("2.12", "a recording with `.backward()` in it is not saved")
def test_real_models_are_not_recorded_by_the_next_process(cache):
    def captures(hash_seed):
        path = os.pathsep.join([str(ROOT / "benchmarks"), *sys.path])
        env = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": hash_seed, "FIRESTEEL_LOGS": "cache"}
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("saved_models.py")], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0 and "Does not save" not in done.stderr, done.stderr[-3000:]
        return json.loads(done.stdout), done.stderr

    first, _ = captures("1")
    second, reasons = captures("2")
    assert all(first.values()) and second == dict.fromkeys(first, 0), reasons[-3000:]


if __name__ == "__main__":
    SAMPLE.write_bytes(saved())
