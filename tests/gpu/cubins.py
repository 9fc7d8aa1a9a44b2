"""Compiles every kernel of a GPT-2 training step for sm_90 with Triton's own compiler, and checks that none spills.

The model is on the meta device, which stands in for a GPU as far as Triton's driver. So Firesteel's own code compiles,
loads and launches each kernel, and only the driver's last calls are replaced, by checks of their arguments.
"""

import contextlib
import re
import subprocess
import tempfile
import types

import firesteel
import torch
import triton
from firesteel import _gpu, _logs
from firesteel._gpu import cuda
from programs import FORMS, on_floats, on_integers
from transformers import GPT2Config, GPT2LMHeadModel

launched = []


def launcher(source, metadata):
    def launch(x, y, z, stream, function, packed, launch_metadata, on_enter, on_exit, *arguments):
        assert 0 < x < 2**31 and (y, z, stream) == (1, 1, "current")
        assert [type(argument) for argument in arguments] == [int] * len(source.signature)
        launched.append(metadata.name)

    return launch


def pretend():
    utilities = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 48 << 10},
        load_binary=lambda *_: ("module", "function", 0, 0, 1024),
        unload_module=id,
    )
    driver = {"get_current_device": int, "get_current_stream": lambda device: "current", "launcher_cls": launcher}
    driver["get_current_target"] = lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(types.SimpleNamespace(utils=utilities, **driver))
    backend = cuda.Cuda(torch.device("cpu"))
    backend._api = types.SimpleNamespace(
        get_device_capability=lambda device: (9, 0), is_current_stream_capturing=bool, device=contextlib.nullcontext
    )
    _gpu.backend = lambda device, needs_triton: backend
    return backend


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(amount) for name, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


def training_step(backend):
    entries = []
    with torch.device("meta"):
        model, ids = GPT2LMHeadModel(GPT2Config(n_layer=2)).train(), torch.zeros(8, 1024, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    forward, update = firesteel.compile(model), firesteel.compile(optimizer.step)
    with _logs.listening({"emit"}, entries.append):
        for _ in range(5):
            optimizer.zero_grad()
            forward(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            update()
            firesteel.wait_for_kernels()

    binaries = [kernel.compiling.result() for kernel in backend._kernels.values()]
    usages = [resources(binary) for binary in binaries]
    for binary, usage in zip(binaries, usages):
        print(f"{binary.name:48} {binary.metadata.num_warps} warps  {usage}")
    print(f"{len(binaries)} kernels, {len(launched)} launches, at most {max(it['REG'] for it in usages)} registers")
    assert all(usage["STACK"] == usage["LOCAL"] == 0 for usage in usages), "a kernel spills"
    assert all(".target sm_90" in binary.asm["ptx"] for binary in binaries)
    assert any("__assertfail" in binary.asm["ptx"] for binary in binaries), "indices are not checked"
    assert all(any(part in name for name in launched) for part in ("softmax", "gather", "scatter", "tanh"))
    assert sum(entry.message.startswith("compile ") and entry.compile_id > 0 for entry in entries) == len(binaries)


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
    for fn, arguments, dynamic in calls:
        compiled, before = firesteel.compile(fn, dynamic=dynamic), len(launched)
        for _ in range(3):
            compiled(*arguments)
            firesteel.wait_for_kernels()
        assert len(launched) > before


if __name__ == "__main__":
    training_step(pretend())
    other_forms()
    assert firesteel.counters()["fallbacks"] == 0
