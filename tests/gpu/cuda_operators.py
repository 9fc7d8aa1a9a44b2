"""The stand-in's operators whose results on CUDA have other forms than on the CPU, or that only CUDA has.

`tests/kernels/test_cuda_rules.py` holds Firesteel's rules for them to PyTorch's own account of those forms.
"""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _widened(args):
    return tree_map_only(torch.Tensor, lambda it: it.to(torch.promote_types(it.dtype, torch.float32)), args)


def _layer_norm(x, *rest):
    y, mean, scale = aten.native_layer_norm.default(*_widened((x, *rest)))
    return y.to(x.dtype), mean, scale


def _batch_norm(*args):
    x, weight, bias, mean, variance, training, _, epsilon = wide = _widened(args)
    y, *saved = aten.native_batch_norm.default(*wide)
    for running, updated in zip(args[3:5], (mean, variance)):
        if running is not None:
            running.copy_(updated)
    return y.to(args[0].dtype), *(saved if training else (mean.clone(), (variance + epsilon).rsqrt()))


def _gradient(op, weight_at):
    def gradient(*args):
        x, weight = args[1], args[1] if args[weight_at] is None else args[weight_at]
        gradients = op(*_widened(args))
        return tuple(it if it is None else it.to(like.dtype) for it, like in zip(gradients, (x, weight, weight)))

    return gradient


def _softmax(op):
    return lambda x, dim, widens: op(x.float() if widens else x, dim, False)


def _softmax_gradient(op):
    return lambda gradient, y, dim, dtype: op(gradient, y, dim, gradient.dtype).to(dtype)


def _cudnn_batch_norm_backward(x, gradient, *rest):
    return NORMALISATIONS[aten.native_batch_norm_backward.default](gradient, x, *rest[:5], True, rest[5], [True] * 3)


NORMALISATIONS = {
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _gradient(aten.native_layer_norm_backward.default, 5),
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _gradient(aten.native_batch_norm_backward.default, 2),
    aten.cudnn_batch_norm.default: lambda *args: (*_batch_norm(*args), torch.empty(24, dtype=torch.uint8)),
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    **{op.default: _softmax(op.default) for op in (aten._softmax, aten._log_softmax)},
    **{
        op.default: _softmax_gradient(op.default)
        for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
}
"""These take tensors on the CPU, and those below take the device's."""


def batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon, may_use_cudnn):
    op = aten.cudnn_batch_norm if may_use_cudnn and weight is not None and bias is not None else aten.native_batch_norm
    return op(x, weight, bias, mean, variance, training, momentum, epsilon)[0]


def attention(kind, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Chooses a fused operator, as PyTorch does for CUDA."""
    if kind == "flash" and attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
        attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
    for_backward = torch.is_grad_enabled() and any(it.requires_grad for it in (query, key, value))
    op = aten._scaled_dot_product_cudnn_attention if kind == "cudnn" else aten._scaled_dot_product_efficient_attention
    return op(query, key, value, attn_mask, for_backward, dropout_p, is_causal, scale=scale)[0]


def _scores(query, key, bias, is_causal, scale):
    scores = query.float() @ key.float().mT * (scale or query.size(3) ** -0.5)
    scores = scores if bias is None else scores + bias
    return scores + torch.full_like(scores, -torch.inf).triu(1) if is_causal else scores


def _kept(weights, dropout, seed):
    if not dropout:
        return 1
    positions = torch.arange(weights.numel()).view(weights.shape).to(weights.device)
    return ((positions + seed) ** 2 % 1009 >= dropout * 1009) / (1 - dropout)


def _forward(query, key, value, bias, dropout, is_causal, scale):
    seed = torch.randint(1009, (), device=query.device) if dropout else query.new_zeros((), dtype=torch.int64)
    scores = _scores(query, key, bias, is_causal, scale)
    result = scores.softmax(3) * _kept(scores, dropout, seed) @ value.float()
    return torch.empty_like(query).copy_(result), scores.logsumexp(3), seed


def _backward(gradient, query, key, value, bias, statistics, seed, dropout, is_causal, scale):
    weights = (_scores(query, key, bias, is_causal, scale) - statistics).exp()
    kept, gradient = _kept(weights, dropout, seed), gradient.float()
    of_weights = gradient @ value.float().mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(3, keepdim=True))
    scaled = of_scores * (scale or query.size(3) ** -0.5)
    gradients = scaled @ key.float(), scaled.mT @ query.float(), (weights * kept).mT @ gradient
    return *(torch.empty_like(x).copy_(it) for x, it in zip((query, key, value), gradients)), of_scores.to(query.dtype)


def _flash(query, key, value, dropout=0.0, is_causal=False, gives_mask=False, scale=None):
    result, statistics, seed = _forward(query, key, value, None, dropout, is_causal, scale)
    state = seed.repeat(2).view(torch.uint64), seed.clone().view(torch.uint64)
    return result, statistics, None, None, query.size(2), key.size(2), *state, query.new_empty(0)


def _flash_backward(gradient, query, key, value, result, statistics, _, __, queries, keys, *rest, scale=None):
    dropout, is_causal, state, _ = rest
    assert (queries, keys, state.dtype, state.device) == (query.size(2), key.size(2), torch.uint64, query.device)
    seed = state.view(torch.int64)[0]
    return _backward(gradient, query, key, value, None, statistics[..., None], seed, dropout, is_causal, scale)[:3]


def _cudnn(query, key, value, bias, for_backward, dropout=0.0, is_causal=False, gives_mask=False, scale=None):
    result, statistics, seed = _forward(query, key, value, bias, dropout, is_causal, scale)
    statistics = statistics[..., None] if for_backward else None
    return result, statistics, None, None, query.size(2), key.size(2), seed, seed.clone(), None


def _cudnn_backward(gradient, query, key, value, result, statistics, seed, offset, bias, *rest, scale=None):
    assert rest[2:4] == (query.size(2), key.size(2)) and seed.device == offset.device == query.device
    return _backward(gradient, query, key, value, bias, statistics, seed, *rest[4:], scale)[:3]


def _is_capturing(query):
    return torch.get_device_module(query.device).is_current_stream_capturing()


def _heads_inside(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _efficient(query, key, value, bias, for_backward, dropout=0.0, is_causal=False, scale=None):
    result, statistics, seed = _forward(query, key, value, bias, dropout, is_causal, scale)
    statistics = F.pad(statistics, (0, -query.size(2) % 32)) if for_backward else statistics[..., :0].clone()
    seed = seed if _is_capturing(query) else seed.cpu()
    return _heads_inside(result), statistics, seed, seed.clone()


def _efficient_backward(gradient, query, key, value, bias, result, statistics, seed, offset, *rest, scale=None):
    dropout, wanted, is_causal = (*rest, False)[:3]
    assert not dropout or seed.is_cpu == offset.is_cpu != _is_capturing(query), "the state is read where it is not"
    statistics = statistics[..., : query.size(2), None]
    *gradients, of_bias = _backward(gradient, query, key, value, bias, statistics, seed, dropout, is_causal, scale)
    return *map(_heads_inside, gradients), of_bias if wanted[3] else None


ATTENTION = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
}
