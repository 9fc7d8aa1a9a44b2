"""Counts the captures of a long text generation, and times its guards against its decoding steps.

python benchmarks/guards.py [--tokens 200] [--model NAME]
"""

import argparse
import functools
import logging
import re
import statistics
import time

import firesteel
import torch
from transformers import AutoModelForCausalLM


class GuardTimes(logging.Handler):
    """Collects the microseconds that the `guard_times` log reports."""

    def __init__(self):
        super().__init__()
        self.times = []

    def emit(self, record):
        self.times += map(float, re.findall(r"after ([\d.]+) microseconds", record.getMessage()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    compiled, handler, steps = firesteel.compile(model.forward, fullgraph=True), GuardTimes(), []

    @functools.wraps(model.forward)
    def timed(*args, **kwargs):
        handler.times.clear()
        start = time.perf_counter()
        result = compiled(*args, **kwargs)
        steps.append(((time.perf_counter() - start) * 1e6, sum(handler.times)))
        return result

    model.forward = timed
    firesteel.set_logs(guard_times=True)
    logging.getLogger("firesteel").handlers = [handler]
    ids = torch.tensor([[504, 3575, 282, 4649, 314, 260]])
    lengths = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    step, guards = map(statistics.median, zip(*steps))
    print(f"{args.tokens} tokens, {firesteel.counters()['captures']} captures")
    print("first steps:", ", ".join(f"{taken / 1e3:.0f} ms" for taken, _ in steps[:6]))
    print(f"median step {step / 1e3:.1f} ms, guards {guards:.0f} us ({guards / step:.2%})")


if __name__ == "__main__":
    main()
