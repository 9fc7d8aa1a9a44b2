"""Exports the two pretrained models that the other examples here run: python export_models.py FOLDER [NAME ...]"""

import sys
from pathlib import Path

import firesteel
import torch
from torch.export import Dim
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, StaticCache

MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256


class Embedder(torch.nn.Module):
    """Gives one unit vector for each sentence."""

    def __init__(self):
        super().__init__()
        self.model = AutoModel.from_pretrained(MINILM)

    def forward(self, ids, mask):
        hidden = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1))


class Generator(torch.nn.Module):
    """Takes the next tokens of a text, and scores the token after them. Its cache is state."""

    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        self.cache = StaticCache(self.model.config, max_cache_len=CONTEXT)

    def forward(self, ids):
        return self.model(input_ids=ids, cache=self.cache, logits_to_keep=1).logits[:, -1]


def minilm(folder):
    ids = torch.randint(1000, 2000, (2, 8))
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    exported = firesteel.export(Embedder().eval(), (ids, torch.ones_like(ids)), dynamic_shapes=(sizes, sizes))
    exported.save(folder / "minilm.firesteel")


def smollm2(folder):
    ids = torch.randint(1000, 2000, (1, 8))
    exported = firesteel.export(Generator().eval(), (ids,), dynamic_shapes={"ids": {1: Dim("length", max=CONTEXT)}})
    exported.save(folder / "smollm2.firesteel")
    AutoTokenizer.from_pretrained(SMOLLM2).backend_tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    exports = {"minilm": minilm, "smollm2": smollm2}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(exports):
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or exports:
        exports[name](folder)
