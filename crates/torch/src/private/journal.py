"""Keeps what ordered operators did, so that code which has to run again does not run them again."""

import threading

import torch

COLLECTIVES = "_c10d_functional"
REGISTRY = torch._library.simple_registry.singleton._data
stack_length, stack_at = torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_stack_at
push, pop = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
default_generator = None
"""Set by the loader. It gives an object that stands for the generators of all the devices in use."""


def is_wait(overload):
    return overload.namespace == COLLECTIVES and overload._opname.startswith(("wait_", "_wrap_"))


def is_ordered(callee):
    """It is declared to be, or communicates, or could have no other purpose than an effect."""
    if isinstance(callee, torch._ops.OpOverloadPacket):
        return any(is_ordered(getattr(callee, name)) for name in callee.overloads())
    if not isinstance(callee, torch._ops.OpOverload):
        return False
    if callee.namespace in ("aten", "prim", "profiler"):
        return callee._name == "aten::_print"
    if callee.namespace.startswith(COLLECTIVES):
        return not is_wait(callee)
    entry, schema = REGISTRY.get(callee._name), callee._schema
    return entry is not None and entry.effect.effect is not None or not (schema.returns or schema.is_mutable)


def any_is_ordered():
    """Whether code that cannot be seen into could call an ordered operator."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    definitions = list(torch._library.custom_ops.OPDEFS.values())
    if any(is_ordered(it._opoverload) for it in definitions if not str(it._init_fn.__module__).startswith("torch.")):
        return True
    is_own = ("aten::", "higher_order::", "profiler::")
    return any(entry.effect.effect and not name.startswith(is_own) for name, entry in list(REGISTRY.items()))


def mapped(function, value):
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found


def written(overload, args, kwargs):
    parameters = enumerate(overload._schema.arguments)
    return tensors_in([args[at] if at < len(args) else kwargs.get(it.name) for at, it in parameters if it.is_write])


class Deed:
    """One call: its result or exception, and what it left in its arguments and in the generator."""

    def __init__(self, overload, args, kwargs):
        self.overload, self.result, self.error = overload, None, None
        try:
            self.result = overload(*args, **kwargs)
        except Exception as error:
            self.error = error
        if overload.namespace.startswith(COLLECTIVES):
            mapped(torch.ops._c10d_functional.wait_tensor, self.result)
        targets = written(overload, args, kwargs)
        places = {id(target): at for at, target in enumerate(targets)}
        self.contents = [target.clone() for target in targets]
        self.kept = mapped(lambda it: Target(places[id(it)]) if id(it) in places else it.clone(), self.result)
        self.generator = default_generator().get_state()

    def repeat(self, args, kwargs):
        targets = written(self.overload, args, kwargs)
        for target, contents in zip(targets, self.contents):
            target.copy_(contents)
        default_generator().set_state(self.generator)
        self.result = restored(self.kept, targets)

    def outcome(self):
        result, self.result = self.result, None
        if self.error is not None:
            raise self.error
        return result


class Target(int):
    """Stands for a result that is one of the written arguments."""


def restored(kept, targets):
    if isinstance(kept, (list, tuple)):
        return type(kept)(restored(item, targets) for item in kept)
    return targets[kept] if type(kept) is Target else mapped(torch.clone, kept)


class Journal:
    """A dispatch mode that answers ordered calls from its deeds as long as those last, and notes further ones."""

    supports_higher_order_operators = True
    is_infra_mode = ignore_compile_internals = staticmethod(bool)

    def __init__(self, deeds=(), is_rerun=False):
        self.deeds, self.position, self.is_rerun = list(deeds), 0, is_rerun

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if types:
            return NotImplemented
        if self.is_behind() and getattr(overload, "_name", "") == "c10d::allreduce_":
            return self.reduce_in_place(args[0])
        if (self.is_behind() or not self.is_rerun) and is_ordered(overload):
            return self.perform(overload, args, kwargs or {})
        return overload(*args, **kwargs or {})

    def is_behind(self):
        return self.position < len(self.deeds)

    def perform(self, overload, args, kwargs):
        if self.is_behind() and self.deeds[self.position].overload is overload:
            self.deeds[self.position].repeat(args, kwargs)
        else:
            self.deeds[self.position :] = [Deed(overload, args, kwargs)]
        self.position += 1
        return self.deeds[self.position - 1].outcome()

    def reduce_in_place(self, tensors):
        """Recordings take the functional collective for `dist.all_reduce`, and plain Python does not."""
        tensors[0].copy_(self.deeds[self.position].kept)
        self.position += 1
        done = torch.futures.Future()
        done.set_result(tensors)
        return tensors, torch._C._distributed_c10d._create_work_from_future(done).boxed()

    def since(self, position):
        return Journal(self.deeds[position:])

    def begin_rerun(self):
        """Stays on the thread's stack of modes, in the place of an earlier rerun. Gives the number of new modes."""
        if not self.deeds:
            return 0
        earlier = [pop(None)] if is_rerunning() else []
        push(Journal(self.deeds + [deed for it in earlier for deed in it.deeds[it.position :]], is_rerun=True))
        return 1 - len(earlier)


def is_rerun(mode):
    return type(mode) is Journal and mode.is_rerun


def is_rerunning():
    return stack_length() > 0 and is_rerun(stack_at(stack_length() - 1))


def settle():
    """Ends a rerun that has caught up, and says whether there was one."""
    return is_rerunning() and not stack_at(stack_length() - 1).is_behind() and pop(None) is not None


def end_rerun():
    """The user's code may have left modes of its own above it."""
    above = []
    while not is_rerun(mode := pop(None)):
        above.append(mode)
    for mode in reversed(above):
        push(mode)


def is_watched():
    """Whether a mode of the user's expects to see eager's operators."""
    return any(type(stack_at(depth)) is not Journal for depth in range(stack_length()))


class Program(threading.local):
    journal = None


PROGRAM = Program()


def for_programs(overload):
    """What a Program calls in the place of an ordered operator."""
    return lambda *args, **kwargs: (PROGRAM.journal or Journal()).perform(overload, args, kwargs)
