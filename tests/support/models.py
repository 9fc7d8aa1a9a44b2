"""Helpers for the tests of exported models."""

import json
import zlib

import firesteel
import torch
from torch import nn
from torch.export import Dim

CHECKSUM = slice(50, 58)


class Sample(nn.Module):
    """The model of `samples/model_v1.firesteel`. It has tied weights, state, nested results and several graphs."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.mix, self.norm = nn.Conv1d(8, 8, 3, padding=1, groups=2), nn.LayerNorm(8)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros(11))
        for parameter in self.parameters():
            parameter.data = torch.arange(parameter.numel()).mul(1.7).sin().view_as(parameter)

    def forward(self, ids, *, scale=0.5):
        self.seen.index_add_(0, ids.flatten(), torch.ones(ids.numel()))
        x = self.embed(ids)
        x = x + nn.functional.max_pool1d(self.mix(x.mT), 3, 1, 1).mT
        heads = self.norm(x).unflatten(2, (2, 4)).transpose(1, 2)
        x = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True, scale=scale)
        logits = self.head(x.transpose(1, 2).flatten(2)).cumsum(1)
        return {"logits": logits, "more": (logits[:, -1].topk(2), self.seen * 2, None)}


def export_sample():
    sizes = {"ids": {0: Dim("batch"), 1: Dim("length", max=40)}}
    return firesteel.export(Sample().eval(), (torch.arange(6).view(2, 3),), {"scale": 0.5}, dynamic_shapes=sizes)


def split_file(contents):
    """The header of a model's file, with its manifest parsed, and its weights' bytes."""
    end = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:end])
    header["__metadata__"]["model"] = json.loads(header["__metadata__"]["model"])
    return header, contents[end:]


def join_file(header, weights):
    """The inverse of `split_file`. The checksum is right, whatever the header says."""
    metadata = header["__metadata__"] | {"model": json.dumps(header["__metadata__"]["model"])}
    text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return with_checksum(len(text).to_bytes(8, "little") + text + weights)


def with_checksum(contents):
    before, after = contents[: CHECKSUM.start], contents[CHECKSUM.stop :]
    return before + b"%08x" % zlib.crc32(before + after) + after
