"""What `test_distributed.py` runs on each rank. Every scenario must give what it gives eagerly.

Midway, rank 0 alone forgets what it has compiled or meets a new size, so the ranks run different code.
"""

import contextlib
import datetime
import functools
import json
import sys
import warnings

import firesteel
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from support import logged, warm
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
RANK, MESH = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def turns(count=8):
    for turn in range(count):
        if turn == count // 2 and RANK == 0:
            assert firesteel.counters()["fallbacks"] == 0
            firesteel.reset()
        yield turn


def train(kind, compiles_step, compile):
    torch.manual_seed(0)
    net = nn.Sequential(Block(), Block())
    if kind == "ddp":
        net = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-3)
    elif kind == "fsdp":
        fully_shard(net[0], mesh=MESH), fully_shard(net[1], mesh=MESH), fully_shard(net, mesh=MESH)
    else:
        for block in net:
            parallelize_module(block, MESH, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-3)
    forward = net if compiles_step else compile(net)

    def step(x):
        optimizer.zero_grad()
        loss = forward(x).sin().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = compile(step) if compiles_step else step
    torch.manual_seed(1 if kind == "tensor_parallel" else 1 + RANK)
    return [step(torch.randn(6, 8)) for _ in turns()], [whole(parameter) for parameter in net.parameters()]


def explicit_collectives(compile):
    # Older releases of torch have only the second name.
    all_gather = getattr(collectives, "all_gather_single", None) or collectives.all_gather_tensor

    def fn(x, weight, index):
        total = collectives.all_reduce((x * weight).sin(), "sum", dist.group.WORLD)
        gathered = all_gather(x.cos(), 0, MESH)
        largest = x * dist.get_rank()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        picked = gathered[index]
        return (total + largest).sum() + (picked.sum() if len(picked) > 2 else picked.prod())

    fn, weight, results = compile(fn, fullgraph=True), torch.ones(3, requires_grad=True), []
    for is_training in False, True:
        for turn, index in zip(turns(), [[1], [1], [1, 2], [99], [1, 2], [0, 1], [0, 1, 2], [99]]):
            x, index = torch.full((3,), turn + RANK * 0.5), torch.tensor(index if RANK == 0 else [1])
            with torch.set_grad_enabled(is_training), contextlib.suppress(IndexError):
                results.append(fn(x, weight, index))
            if is_training and turn % 4 < 3:
                results[-1].backward()
    return results, weight.grad


def sharded_arithmetic(compile):
    torch.manual_seed(0)
    left = distribute_tensor(torch.randn(4, 8), MESH, [Shard(1)]).requires_grad_()
    right = distribute_tensor(torch.randn(8, 4), MESH, [Shard(0)]).requires_grad_()
    fn, results = compile(lambda left, right: (left.sin() @ right).relu() * 2, fullgraph=True), []
    for is_training in False, True:
        for _ in turns():
            with torch.set_grad_enabled(is_training):
                result = fn(left, right)
            if is_training:
                result.sum().backward()
            results.append(whole(result))
    return results, whole(left.grad), whole(right.grad)


SCENARIOS = {
    f"{kind}_{'step' if compiles_step else 'model'}": functools.partial(train, kind, compiles_step)
    for kind in ("ddp", "fsdp", "tensor_parallel")
    for compiles_step in (False, True)
} | {"collectives": explicit_collectives, "dtensor": sharded_arithmetic}


def outcome(scenario):
    firesteel.reset()
    with logged("ddp_graphs") as division, logged("overlap") as overlap, logged("aot_graphs") as graphs:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Firesteel")
            got = scenario(firesteel.compile)
    counters = dict(firesteel.counters())
    torch.testing.assert_close(got, scenario(lambda fn, **_: fn), rtol=1e-4, atol=1e-4)
    return {**counters, "division": division, "overlap": overlap, "graphs": graphs}


def operators_around_a_collective():
    """The operators of a compiled call that has work to do before it needs a collective's result, in order."""

    @firesteel.compile(fullgraph=True)
    def fn(x):
        total = collectives.all_reduce(x + RANK, "sum", dist.group.WORLD)
        return x.sort().values * total

    x = torch.randn(64)
    warm(fn, x)
    with torch.profiler.profile() as profile:
        fn(x)
    return [event.name for event in profile.events()]


if __name__ == "__main__":
    outcomes = {name: outcome(scenario) for name, scenario in SCENARIOS.items()}
    outcomes["collectives"]["operators"] = operators_around_a_collective()
    with open(f"{sys.argv[1]}/{RANK}.json", "w") as file:
        json.dump(outcomes, file)
    dist.destroy_process_group()
