"""Continues a text with the SmolLM2 that `export_models.py` writes: python generate.py FOLDER TEXT

It needs `firesteel_runtime` and `tokenizers`, and no PyTorch.
"""

import sys
from pathlib import Path

import firesteel_runtime
import numpy
from tokenizers import Tokenizer

NEW_TOKENS = 24

if len(sys.argv) != 3:
    sys.exit(__doc__)
folder, prompt = Path(sys.argv[1]), sys.argv[2]
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
model = firesteel_runtime.load(folder / "smollm2.firesteel")

# The model keeps the keys and values of all that it has seen, until `model.reset()`.
tokens = unseen = tokenizer.encode(prompt).ids
for _ in range(NEW_TOKENS):
    unseen = [int(model(numpy.array([unseen], dtype=numpy.int64)).argmax())]
    tokens = tokens + unseen
print(tokenizer.decode(tokens))
