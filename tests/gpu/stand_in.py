"""A device that stands in for a GPU. Its tensors lie in the CPU's memory, but PyTorch treats them as an accelerator's.

Like a GPU it refuses to mix with the CPU, and has its own generator, autocast and autograd thread. Its graphs replay
what they captured, at fixed addresses. Firesteel drives it by the same code as `torch.cuda`, whose signatures check
each call, and as CUDA's driver, behind which Triton's interpreter runs the kernels.
"""

import contextlib
import ctypes
import functools
import inspect
import math
import threading
import types

import cuda_operators
import torch
from firesteel import _gpu
from firesteel._gpu import cuda, driver, interpreter
from firesteel._prelude.pytorch import flex
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten, KEYS = torch.ops.aten, torch._C.DispatchKey
NAME = "standin"

# What the tests steer.
state = types.SimpleNamespace(capture=None, fails_capture=False, largest_allocation=math.inf)
# With no memory to spare, kernels are checked on the CPU, whose operators are far quicker than the stand-in's.
vars(state).update(is_forked=False, attention="flash", free_bytes=0)
may_compile = threading.Event()
may_compile.set()
_generator = torch.Generator()
_thread = threading.local()


def _as_in(real):
    def decorate(function):
        def checked(*args, **kwargs):
            inspect.signature(real).bind(*args, **kwargs)
            return function(*args, **kwargs)

        return checked

    return decorate


class Stream:
    def __init__(self):
        self.cuda_stream, self.workspace = id(self), 0

    @_as_in(torch.cuda.Stream.wait_stream)
    def wait_stream(self, other):
        pass


_default_stream = Stream()


def _current_stream(device=None):
    return getattr(_thread, "stream", _default_stream)


@contextlib.contextmanager
def _on_stream(stream):
    before, _thread.stream = _current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = before


class Graph:
    """As in torch 2.14, destroying one frees the workspace that all the graphs from its stream use."""

    def __init__(self):
        self.work, self.memory, self.stream = [], [], None

    def __del__(self):
        if self.stream:
            self.stream.workspace += 1

    @_as_in(torch.cuda.CUDAGraph.capture_begin)
    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert _current_stream() is not _default_stream, "a graph cannot be captured on the default stream"
        state.capture, self.stream, self.workspace = self, _current_stream(), _current_stream().workspace

    @_as_in(torch.cuda.CUDAGraph.capture_end)
    def capture_end(self):
        state.capture = None
        if state.fails_capture:
            raise RuntimeError("operation not permitted when stream is capturing")

    @_as_in(torch.cuda.CUDAGraph.pool)
    def pool(self):
        return 0, 1

    @_as_in(torch.cuda.CUDAGraph.replay)
    def replay(self):
        assert self.workspace == self.stream.workspace, "the graph's workspace has been freed"
        for work in self.work:
            work()


def _rng_state(device):
    if state.is_forked:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    return _generator.get_state()


def device_module():
    module = types.ModuleType(NAME)
    like_cuda = {
        "current_device": lambda: 0,
        "current_stream": _current_stream,
        "device": lambda device: contextlib.nullcontext(),
        "device_count": lambda: 1,
        "get_device_capability": lambda device: (9, 0),
        "get_device_name": lambda: "a stand-in device",
        "get_rng_state": _rng_state,
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: state.capture is not None,
        "is_initialized": lambda: True,
        "manual_seed_all": _generator.manual_seed,
        "mem_get_info": lambda device: (state.free_bytes, 1 << 36),
        "memory_allocated": lambda device: 0,
        "memory_reserved": lambda device: 0,
        "set_rng_state": lambda tensor, device: _generator.set_state(tensor),
        "stream": _on_stream,
        "synchronize": lambda: None,
    }
    vars(module).update({name: _as_in(getattr(torch.cuda, name))(call) for name, call in like_cuda.items()})
    vars(module).update(Stream=Stream, CUDAGraph=Graph, _is_in_bad_fork=lambda: state.is_forked)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    return module


class Library:
    """CUDA's driver. A subclass says how a kernel is loaded and run."""

    def __init__(self):
        self.cuLaunchKernel, self.error = interpreter.LaunchKernel(self._launch), None

    def _launch(self, function, programs, y, z, threads, height, depth, shared_bytes, stream, arguments, extra):
        try:
            assert getattr(_thread, "context", None), "invalid device context"
            assert 0 < programs < 2**31 and y == z == height == depth == 1 and extra is None, "invalid argument"
            assert stream == _current_stream().cuda_stream, "a launch on another stream than the current one"
            self.launch(function, programs, threads, shared_bytes, arguments)
        except BaseException as error:
            self.error = repr(error).encode()
            return 1
        return 0

    def cuGetErrorString(self, status, text):
        text._obj.value = self.error

    def cuCtxGetCurrent(self, context):
        context._obj.value = getattr(_thread, "context", None)

    def cuDeviceGet(self, device, index):
        device._obj.value = index or 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 1 + device.value

    def cuCtxSetCurrent(self, context):
        _thread.context = context.value

    def cuModuleLoadData(self, module, cubin):
        assert _thread.context and not state.capture
        module._obj.value = self.load(cubin)

    def cuModuleGetFunction(self, function, module, name):
        function._obj.value = module.value


class InterpretingLibrary(Library):
    def __init__(self):
        super().__init__()
        self.kernels = {}

    def compile(self, name, source, parameters, warps, arch):
        may_compile.wait()
        kernel = interpreter.Kernel(name, source, parameters)
        self.kernels[id(kernel)] = kernel
        return cuda.Binary(name, b"%d" % id(kernel), 32 * warps, 0)

    def load(self, cubin):
        return int(cubin)

    def launch(self, function, programs, threads, shared_bytes, addresses):
        kernel = self.kernels[function]
        arguments = kernel.read(addresses)
        if state.capture:
            state.capture.work.append(lambda: kernel.launch(programs, arguments))
        else:
            assert kernel.launch(programs, arguments), "device-side assert triggered"


def _set_memory(tensor, owner):
    memory = owner.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.owner = memory
    if state.capture:
        state.capture.memory.append(memory)
    layout = owner.storage_offset(), owner.shape, owner.stride()
    aten.set_.source_Storage_storage_offset._op_dk(KEYS.CPU, tensor, storage, *layout)
    return tensor


def _there(tensor):
    return _set_memory(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _here(tensor):
    if tensor.is_cpu:
        return tensor
    memory, layout = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(memory.owner, *layout)


def _poisoned(tensor):
    ctypes.memset(tensor.untyped_storage().data_ptr(), 0xFF, tensor.untyped_storage().nbytes())
    return tensor


def _call(op, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return cuda_operators.NORMALISATIONS.get(op, op)(*args, **kwargs)
    with torch.random.fork_rng([]):
        torch.set_rng_state(_generator.get_state())
        result = op(*args, **kwargs)
        _generator.set_state(torch.get_rng_state())
    return result


def _capture(op, args, kwargs):
    if op is aten._local_scalar_dense.default:
        raise RuntimeError("operation not permitted when stream is capturing")
    given, before = tree_leaves((args, kwargs)), _generator.get_state()
    copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    originals = {id(copy): original for copy, original in zip(tree_leaves(copies), given)}
    result = tree_map_only(torch.Tensor, lambda it: originals.get(id(it), _poisoned(it)), _call(op, *copies))
    _generator.set_state(before)

    def work():
        for place, value in zip(tree_leaves(result), tree_leaves(_call(op, args, kwargs))):
            if isinstance(place, torch.Tensor) and place is not value:
                place.copy_(value)

    state.capture.work.append(work)
    return result


def _run(op, *args, **kwargs):
    # A number that PyTorch had wrapped in a tensor arrives bare, and only a few operators take it like that.
    if not torch._C._should_allow_numbers_as_tensors(op._opname):
        is_bare = lambda it, parameter: type(it) in (int, float, bool) and str(parameter.type) == "Tensor"  # noqa: E731
        args = [torch.tensor(it[0], device="cpu") if is_bare(*it) else it[0] for it in zip(args, op._schema.arguments)]
    tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    if any(it.is_cpu and it.dim() for it in tensors) and not any(it in op.name() for it in ("copy", "index")):
        raise RuntimeError(f"Expected all tensors of {op.name()} to be on the same device")
    aliases = {id(tensor): _here(tensor) for tensor in tensors}
    swap = lambda it: torch.device("cpu") if isinstance(it, torch.device) else aliases.get(id(it), it)  # noqa: E731
    result = (_capture if state.capture else _call)(op, *tree_map(swap, (args, kwargs)))
    originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}
    for tensor in tensors:
        if (alias := aliases[id(tensor)]).shape != tensor.shape or alias.data_ptr() != tensor.data_ptr():
            _set_memory(tensor, alias)
    return tree_map_only(torch.Tensor, lambda it: originals[id(it)] if id(it) in originals else _there(it), result)


def _allocator(op):
    def allocate(sizes, *args, **kwargs):
        if math.prod(sizes) > state.largest_allocation:
            raise torch.OutOfMemoryError("the stand-in is out of memory")
        return _there(_poisoned(op(sizes, *args, **kwargs | {"device": "cpu"})))

    return allocate


def _autocast_product(x, y):
    dtype = torch.get_autocast_dtype(NAME)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEYS.AutocastPrivateUse1)):
        return aten.mm.default(x.to(dtype), y.to(dtype))


def _attention(*args, **kwargs):
    return cuda_operators.attention(state.attention, *args, **kwargs)


_libraries = [torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten")]


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, device_module())
    anything, operators = _libraries
    anything.fallback(_run, "PrivateUse1")
    anything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    operators.impl("mm", _autocast_product, "AutocastPrivateUse1")
    kernels = {op: _allocator(op) for op in (aten.empty.memory_format, aten.empty_strided.default)}
    for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default):
        kernels[op] = lambda *args, op=op: op._op_dk(KEYS.CPU, *args)
    kernels[aten._copy_from.default] = lambda source, target, *_: _run(aten.copy_.default, target, source)
    kernels[aten.scaled_dot_product_attention.default] = _attention
    # PyTorch would otherwise turn these into other operators before they reach the device.
    direct = *cuda_operators.NORMALISATIONS, aten.convolution.default, aten.convolution_backward.default
    kernels |= {op: functools.partial(_run, op) for op in direct}
    operators.impl("batch_norm", cuda_operators.batch_norm, "AutogradPrivateUse1")
    operators.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    for op, kernel in (kernels | cuda_operators.ATTENTION).items():
        operators.impl(op, kernel, "PrivateUse1")
    # These are the device's own kernels, and no user's overrides.
    torch.library._impls.difference_update(operators._op_impls)

    obstacle = _gpu.obstacle
    _gpu.obstacle = lambda device, needs_triton: None if device.type == NAME else obstacle(device, needs_triton)
    flex.FLEX_GPUS = (NAME,)
    library = InterpretingLibrary()
    cuda.compile_kernel, driver.open_library = library.compile, lambda: library
    return torch.device(NAME, 0)
