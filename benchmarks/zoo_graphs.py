"""Graph networks for the zoo. They are written out here, since `torch_geometric` does not import on torch 2.16."""

import torch
import torch.nn.functional as F
from torch import nn


def with_self_loops(edges, count):
    others = edges[:, edges[0] != edges[1]]
    return torch.cat([others, torch.arange(count).repeat(2, 1)], dim=1)


def aggregate(messages, targets, count, reduction):
    index = targets.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    return messages.new_zeros(count, *messages.shape[1:]).scatter_reduce(
        0, index, messages, reduction, include_self=False
    )


class Convolution(nn.Linear):
    def forward(self, x, edges):
        sources, targets = with_self_loops(edges, len(x))
        scale = x.new_zeros(len(x)).scatter_add_(0, targets, x.new_ones(targets.shape)).pow_(-0.5)
        messages = F.linear(x, self.weight).index_select(0, sources) * (scale[sources] * scale[targets]).unsqueeze(1)
        return x.new_zeros(len(x), self.out_features).index_add_(0, targets, messages) + self.bias


class Sage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.own, self.neighbours = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, x, edges):
        return F.normalize(self.own(x) + self.neighbours(aggregate(x[edges[0]], edges[1], len(x), "mean")))


class Attention(nn.Module):
    def __init__(self, inputs, outputs, heads=2):
        super().__init__()
        self.project = nn.Linear(inputs, outputs)
        self.queries = nn.Parameter(torch.randn(2, heads, outputs // heads))

    def forward(self, x, edges):
        sources, targets = with_self_loops(edges, len(x))
        x = self.project(x).view(len(x), *self.queries.shape[1:])
        scores = F.leaky_relu((x * self.queries[0]).sum(-1)[sources] + (x * self.queries[1]).sum(-1)[targets], 0.2)
        weights = (scores - aggregate(scores.detach(), targets, len(x), "amax")[targets]).exp()
        weights = weights / aggregate(weights, targets, len(x), "sum")[targets]
        return aggregate(x[sources] * weights.unsqueeze(-1), targets, len(x), "sum").flatten(1)


class Network(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = layer(8, 16), layer(16, 4)

    def forward(self, x, edges):
        return self.second(F.dropout(self.first(x, edges).relu(), 0.1, self.training), edges)
