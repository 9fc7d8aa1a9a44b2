"""Data-parallel training on the CPU, with a trace of its last step.

GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py --trace step.json
"""

import argparse

import firesteel
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

WIDTH, DEPTH, BATCH, STEPS = 256, 8, 128, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + nn.functional.gelu(self.linear(self.norm(x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trace", help="where rank 0 writes a Chrome trace")
    trace = parser.parse_args().trace

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = firesteel.compile(nn.Sequential(*(Block() for _ in range(DEPTH))))
    model = DistributedDataParallel(model, bucket_cap_mb=0.5)  # A small model needs small buckets to have several.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step() -> float:
        x = torch.randn(BATCH, WIDTH)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        return loss.item()

    losses = [step() for _ in range(STEPS)]
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    if dist.get_rank() == 0:
        backward_ends = max(it.time_range.end for it in profiler.events() if it.name == "CompiledBackward")
        starts = [it.time_range.start for it in profiler.events() if it.name == "gloo:all_reduce"]
        early = sum(start < backward_ends for start in starts)
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        print(f"{early} of {len(starts)} all-reduces started before the backward ended")
        if trace:
            profiler.export_chrome_trace(trace)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
