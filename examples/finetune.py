"""Fine-tunes distilgpt2 with dropout on, eagerly and compiled from one seed, and compares the losses."""

import argparse
import sys
import time

import firesteel
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

NAME = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 32


def corpus():
    """Python's own help topics, which every installation has."""
    from pydoc_data.topics import topics

    return " ".join(" ".join(topics.values()).split())[:40_000]


def train(tokens, steps, compile):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)

    @compile
    def step(ids):
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    losses, start = [], time.perf_counter()
    for ids in tokens[: steps * BATCH * LENGTH].view(steps, BATCH, LENGTH):
        losses.append(step(ids.clone()).item())
        schedule.step()
    return losses, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, choices=range(1, 101), metavar="1..100")
    steps = parser.parse_args().steps
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokens = AutoTokenizer.from_pretrained(NAME)(corpus(), return_tensors="pt").input_ids[0]

    eager, eager_seconds = train(tokens, steps, lambda step: step)
    ours, our_seconds = train(tokens, steps, firesteel.compile)
    print("step   eager  compiled")
    for index in sorted({*range(0, steps, 10), steps - 1}):
        print(f"{index + 1:4}{eager[index]:8.4f}{ours[index]:10.4f}")
    worst = max(abs(a - b) / a for a, b in zip(eager, ours))
    print(
        f"largest difference {worst:.4%}; eager took {eager_seconds:.1f} s, compiled {our_seconds:.1f} s with its wait"
    )
    print(firesteel.counters())
    return 0 if worst < 0.01 and not firesteel.counters()["fallbacks"] else 1


if __name__ == "__main__":
    sys.exit(main())
