"""Compiles every kernel of a GPT-2 training step for sm_90 with Triton's own compiler, and counts the step's launches.

The model has its real size, on the meta device, which stands in for a GPU as far as CUDA's driver. So Firesteel's own
code compiles, loads and launches each kernel, and only the driver is replaced, by checks of its arguments.
"""

import collections
import re
import subprocess
import tempfile
import types

import cuda_operators
import firesteel
import stand_in
import torch
import triton
from firesteel import _gpu, _logs
from firesteel._gpu import cuda, driver
from programs import FORMS, on_floats, on_integers
from torch.profiler import ProfilerActivity, profile
from transformers import GPT2Config, GPT2LMHeadModel

MOST_LAUNCHES = 250


class Library(stand_in.Library):
    def __init__(self):
        super().__init__()
        self.binaries, self.launched, self.compiled = [], [], {}

    def compile(self, *args, compile_kernel=cuda.compile_kernel):
        binary = compile_kernel(*args)
        self.compiled[binary.cubin] = binary
        return binary

    def load(self, cubin):
        self.binaries.append(self.compiled[cubin])
        return len(self.binaries)

    def launch(self, function, programs, threads, shared_bytes, arguments):
        binary = self.binaries[function - 1]
        assert (threads, shared_bytes) == (binary.threads, binary.shared_bytes) and threads <= 1024
        self.launched.append(binary.name)


library, operators = Library(), torch.library.Library("aten", "IMPL")


def pretend():
    cuda.compile_kernel, driver.open_library = library.compile, lambda: library
    backend = cuda.Cuda(torch.device("cpu", 0))
    backend._api = torch.meta = stand_in.device_module()
    backend.begin_proof = lambda members: types.SimpleNamespace(finish=lambda: None)
    _gpu.backend = lambda device, needs_triton: backend
    attention = lambda *args, **kwargs: cuda_operators.attention("cudnn", *args, **kwargs)  # noqa: E731
    operators.impl("scaled_dot_product_attention", attention, "AutogradMeta")
    torch.library._impls.difference_update(operators._op_impls)


def dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(binary):
    return {name: int(amount) for name, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", dump(binary, "-res-usage"))}


def training_step():
    with torch.device("meta"):
        model, ids = GPT2LMHeadModel(GPT2Config()).bfloat16().train(), torch.zeros(8, 1024, dtype=torch.long)
    optimizer, entries = torch.optim.AdamW(model.parameters(), foreach=True), []

    @firesteel.compile
    def step():
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    with _logs.listening({"emit"}, entries.append):
        for _ in range(4):
            step()
            firesteel.wait_for_kernels()
    library.launched.clear()
    before = firesteel.counters()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled:
        step()
    calls = [event for event in profiled.events() if event.name.startswith("aten::") and not event.cpu_parent]
    copies = [it for it in calls if it.name in ("aten::clone", "aten::copy_") and it.input_shapes[0]]
    products = [it.input_shapes for it in calls if it.name in ("aten::mm", "aten::addmm")]

    launches, usages = collections.Counter(library.launched), [resources(binary) for binary in library.binaries]
    for binary, usage in zip(library.binaries, usages):
        print(f"{binary.name:48} {binary.threads:3} threads  {usage}")
    print(*(f"{count:4} {name}" for name, count in launches.most_common()), sep="\n")
    print(f"{len(usages)} kernels, {launches.total()} launches, at most {max(it['REG'] for it in usages)} registers")
    print(f"calls of ATen: {dict(collections.Counter(it.name for it in calls))}")
    assert firesteel.counters()["opaque_calls"] == firesteel.counters()["graph_breaks"] == 0
    assert firesteel.counters()["compiled_runs"] == before["compiled_runs"] + 1
    assert launches.total() < MOST_LAUNCHES
    assert len(copies) == 1, "only the optimizer's floats are copied, to the device"
    assert products and all(size % 8 == 0 for shapes in products for shape in shapes for size in shape)
    assert all(usage["STACK"] == usage["LOCAL"] == 0 for usage in usages), "a kernel spills"
    assert any(b"__assertfail" in binary.cubin for binary in library.binaries), "indices are not checked"
    assert all(any(part in name for name in launches) for part in ("softmax", "gather", "scatter", "tanh"))
    assert sum(entry.message.startswith("compile ") and entry.compile_id > 0 for entry in entries) == len(usages)


def wide_loads():
    """A batch and a kernel with varying sizes must both load 128 bits at a time."""
    tensors = [torch.empty(length, device="meta") for length in (4096, 9 << 20, 2064)]
    rows = torch.empty(300, 4096, device="meta")
    for fn, arguments, dynamic in (torch._foreach_neg, [tensors], False), (torch.sub, [rows, tensors[0]], True):
        run(fn, arguments, dynamic)
        assert set(re.findall(r"LDG\.E(\.\d+)?", dump(library.binaries[-1], "-sass"))) == {".128"}


def run(fn, arguments, dynamic):
    compiled, before = firesteel.compile(fn, dynamic=dynamic), len(library.launched)
    for _ in range(3):
        compiled(*arguments)
        firesteel.wait_for_kernels()
    assert len(library.launched) > before


def other_forms():
    """Triton's compiler is stricter than its interpreter."""
    calls = [(fn, [torch.empty(shape, device="meta")], True) for fn, shape in FORMS.values()]
    calls += [(on_floats, [torch.empty(9, dtype=it, device="meta")], False) for it in (torch.float64, torch.bfloat16)]
    calls += [
        (on_integers, list(torch.empty(2, 9, dtype=it, device="meta")), False) for it in (torch.uint8, torch.int64)
    ]
    calls += [
        (lambda x: (x + 1, x.argmax(), x.sum(1)), [torch.empty(3, 2**30, dtype=torch.uint8, device="meta")], False)
    ]
    for call in calls:
        run(*call)


if __name__ == "__main__":
    pretend()
    training_step()
    wide_loads()
    other_forms()
    assert firesteel.counters()["fallbacks"] == 0
