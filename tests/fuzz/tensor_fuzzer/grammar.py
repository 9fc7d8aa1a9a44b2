"""The expressions that programs are made of."""

import functools
import re

import torch

# In a template, `x`, `y` and `z` are tensors, `d` and `e` dimensions of `x`, `i` a small integer, `n` a small
# count, `c` a number, `t` a dtype, `k` a truth value and `line` the number of its line.
MOVES = """
{x}.transpose({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze({d}); {x}.select({d}, {i}); {x}.flatten(); {x}.mT
{x}[{i}:]; {x}[..., :{i}]; {x}[..., ::{n}]; {x}[:, {i}::{n}]; {x}[None, ..., {i}]; {x}.reshape({n}, -1)
{x}.reshape(-1, {x}.shape[{d}]); {x}.diagonal({i}, {d}, {e}); {x}.unfold({d}, {n}, {n}); {x}.chunk({n}, {d})[-1]
{x}.expand({n}, *{x}.shape); {x}.expand_as({y}); {x}.contiguous(); {x}.clone(); {x}.flip({d}); {x}.movedim({d}, {e})
{x}.roll({i}, {d}); {x}.repeat_interleave({n}, {d}); {x}.tile({n}, 1); {x}.tril({i}); {x}.triu({i}); -{x}; {x}.abs()
torch.cat([{x}, {y}], {d}); torch.cat([{x}, {x} * 2, {x}], {d}); torch.stack([{x}, {y}], {d}); {x}.relu()
F.pad({x}, ({i}, {n}), value=1); F.pad({x}, ({n}, 0, 1, {i})); F.pad({x}, (1, {n}), mode="reflect")
{x}.index_select({d}, torch.arange({n} + 2) * 3 % {x}.shape[{d}]); {x}[torch.arange({i}, 2)]; {x}.amax({d}, {k})
{x}.amin(({d}, {e})); torch.zeros_like({x}); {x}.new_full(({n}, {x}.shape[{d}]), {i}); {x} * {c}; {x} + {c}
graph_break() or {x}; graph_break() or {x}[...]; {x}.detach(); {x}.unbind({d})[{i}]; {x}.split({n}, {d})[0]
{x}.view(-1); {x}.narrow({d}, {n} - 1, 1); {x}.unflatten({d}, ({n}, -1)); torch.diag_embed({x}[..., :3], {i})
{x}.contiguous(memory_format=torch.channels_last); torch.cat([{x}[..., {n}:], -{x}[..., :{n}]], -1); {x}[..., {i}]
"""
EXACT = """
{x} + {y}; {x} - {y}; {x} * {y}; {c} - {x}; torch.add({x}, {y}, alpha={i}); {x} ** 2; {x}.clamp({i}, 3)
torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x} < {y}; {x} == {y}; {x} >= {c}; {x} != {x}; {x}.isinf()
{x} & {y}; {x} | {y}; {x} ^ {y}; ~{x}; {x} << {n}; {x} >> {n}; {x}.logical_and({y}); {x}.floor(); {x}.round()
{x}.sign(); {x} // {y}; {x} % {y}; {x} // {n}; {x} % {c}; {x}.fmod({n}); torch.where({x} > 0, {y}, {z})
{x}.masked_fill({y} < 1, {i}); {x}.bool(); {x}.float(); {x}.double(); {x}.nan_to_num(0, 9, -9).clamp(0, 99).to({t})
{x}.sum({d}, {k}); {x}.sum(); {x}.sum(({d}, {e})); {x}.any({d}); {x}.all(); {x}.argmax({d}, {k}); {x}.argmin()
{x}.max({d})[{k}]; {x}.cumsum({d}); {x} @ {x}.mT; {x} @ {y}; {x} + {x}.shape[{d}]; {x} * torch.arange({x}.shape[-1])
{x}.gather({d}, ({x} > 0).long()); {x}[({y} > 0).long()]; {x}[..., ({y} > 0).long() - 1]; {x}[{x} > 0]
{x}.scatter_add({d}, ({x} > 0).long(), {x}); {x}.index_add({d}, torch.arange({x}.shape[{d}]) // 2, {x})
F.max_pool2d({x}, {n}, 2, {n} // 2); F.max_pool1d({x}, 2, 1, return_indices=True)[{k}]; {x} - {x}.amax({d}, True)
F.interpolate({x}, scale_factor={n}); {x}.sort({d}, stable=True)[{k}]; {x} * {x}.sum({d}, True); {x}.prod({d}) == 0
F.linear({x}, {y}.flatten(0, -2), {y}.flatten(0, -2)[:, 0]); F.embedding(({y} > 0).long(), {x}.flatten(0, -2))
F.conv2d({x}, {x}[:, :, :{n}, :{n}].nan_to_num(0, 1, 1), None, {k} + 1, {n} // 2); {x}.mT @ {x} + {c}
{x}.addcmul({y}, {z}, value={i}); {x}.cummax({d})[{k}]; {x}.nansum({d}); {x}.count_nonzero({d}); {x}.clamp({y}, {z})
torch.gcd({x}, {y}); {x}.index_fill({d}, torch.tensor([{i}]), {n}); {x}.rot90({i}, ({d}, {e})); F.unfold({x}, {n})
torch.view_as_real(torch.complex({x}, {y}).flip({d})); (torch.view_as_complex(torch.stack([{x}, {y}], -1)) * 2).imag
{x} * {y}.flatten()[0].item(); {x} + ({y} > 0).sum().item(); {x} if ({y} > 0).any() else -{x}; {x}.lerp({y}, 0.25)
"""
# Bilinear interpolation is given floats, since eager's kernel for `uint8` misreads some strides.
ROUNDED = """
{x} / {n}; {x} / ({y}.abs() + 1); {x}.sigmoid(); {x}.tanh(); {x}.clamp(-9, 9).exp(); {x}.abs().sqrt(); {x}.sin()
{x}.log1p(); {x}.mean({d}, {k}); {x}.var({d}); {x}.softmax({d}); {x}.log_softmax({d}); {x}.logsumexp({d})
{x}.norm(dim={d}); F.gelu({x}.clamp(max=99)); F.silu({x}); F.layer_norm({x}, {x}.shape[-1:], eps=0.1)
F.avg_pool2d({x}, {n}, 1, {n} // 2); F.batch_norm({x}, None, None, training=True, eps=0.1); F.dropout({x}, 0.5)
F.scaled_dot_product_attention(*[{x}.nan_to_num(0, 1, 1)] * 2, {x}.nan_to_num(0, 1, 1).flip(-2), is_causal={k})
F.group_norm({x}, {n}, eps=0.1); torch.special.i0e({x}); torch.fft.rfft({x}.nan_to_num(0, 1, 1) / 64, dim={d}).real
F.rms_norm({x}, {x}.shape[-1:], eps=0.1); F.softplus({x}); {x}.erf(); F.gelu({x}.clamp(max=99)) + {y}
{x}.softmax(-1) @ {y}; {x}.softmax(-1).mT @ {x}; {x} * {y}.sigmoid(); {x} * torch.rand_like({x}); {x} * 0.1
F.cross_entropy({x}, ({x}[:, 0] > 0).long()); F.mse_loss({x}, {y}.expand_as({x})); {x} + torch.rand({x}.shape)
F.interpolate({x}.nan_to_num(0, 1, 1) * 1.0, ({n} + 2, 4), mode="bilinear"); F.adaptive_avg_pool2d({x}, {n})
"""
WRITES = """
{x}.add_({y}); {x}.mul_({c}); {x}.sub_({y}, alpha=2); {x}.copy_({y}); {x}.zero_(); {x}.fill_({n}); {x}.neg_()
{x}.clamp_(min={i}); {x}.masked_fill_({y} > 0, {n}); {x}[{i}].mul_(2); {x}[..., {i}:].add_(1); {x}.mT[{i}].copy_({y})
{x}.__setitem__({x} > 0, {n}) or {x}; {x}.index_put_((torch.tensor([0, {i}, 0]),), {x}[0] * 1, True)
{x}.relu_(); {x}[..., ::2].copy_({x}[..., ::2].flip(-1)); {x}.detach().add_(1); {x}[:{n}].sub_({x}[-{n}:] * 2)
{x}.diagonal().zero_(); torch.mul({y}, 2, out={x}) if {x}.shape == {y}.shape else {x}
"""
# `shift` is a tensor that holds 0, except in a last call in which these raise.
FALLIBLE = """
{x}[({y} > 0).long() * shift]; {x}.index_select({d}, shift[None]); ({x} > 0).long() // (shift == 0).long()
F.embedding(shift, {x}.flatten(0, -2)); {x}.scatter({d}, ({x} > 0).long() * shift, 1); {x} + F.one_hot(shift, 1)
"""
# `note` makes a hook that lists its calls in `seen`. `v0` is a leaf. In a dimension of size 1, the stride of its
# `.grad` hangs on counts of references inside the engine.
AUTOGRAD = """
{x}.register_hook(lambda grad: grad * {c}) and {x}; {x}.register_hook(note(seen, {line})) and {x}
{x}.retain_grad() or {x}; {x}.grad_fn.register_prehook(note(seen, {line})) and {x}
v0.register_post_accumulate_grad_hook(note(seen, {line})) and {x}; {x}.sum().backward(retain_graph={k}) or {x}
({x} * {x}).sum().backward(retain_graph=True, inputs=[v0]) or v0.grad.squeeze() * 1
torch.autograd.grad({x}.sin().sum(), {y}, retain_graph=True, create_graph={k})[0]
"""
# `a` and `b` are `x` and `y` as arrays.
NUMPY = """
{a} + {b}; {a} * {c} - {b}; {c} - {a}; {a} < {b}; np.where({a} > 0, {a}, {b}); np.maximum({a}, {b}); abs({a}); {a} ** 2
{a}.sum({d}); {a}.max({d}, keepdims={k}); {a} - {a}.min(); {a} * {b}.sum(); {a}.T; {a}[{i}:]; {a}[..., None] * {n}
{a}.reshape(-1); {a}.astype(np.float32); np.concatenate([{a}, {b}], {d}); np.stack([{a}, {a}], {d}); {a} @ {a}.T
{a} / 4; {a} * np.float32({c}); {a} + np.float64({c}) * 2; np.sort({a}, {d}); {a} + np.arange({n})[:, None]
"""
# These put `body`, an expression of `x`, inside something else.
TRANSFORMS = """
torch.vmap(lambda {x}: {body}, randomness="different")({x}); torch.vmap(lambda {x}: {body}, -1, 0)({x}[..., None])
torch.func.grad(lambda {x}: ({body}).sum())({x}); torch.func.jvp(lambda {x}: {body}, ({x},), ({x} + 1,))[1]
torch.vmap(torch.func.grad(lambda {x}: ({body}).sum()))(torch.stack([{x}, -{x}]))
torch.func.jacrev(lambda {x}: ({body}).flatten()[:2])({x}); Doubled.apply({body}, {x})
"""
CONTROL_FLOW = """
torch.cond(({x} > 0).sum() % 2 == 0, lambda {x}: ({body}) * 1, lambda {x}: -({body}), ({x},))
torch.cond(({x} > 0).sum() % 2 == 0, lambda: ({body}).flatten().float() + 1, lambda: {x}.flatten().float() * 2)
torch.while_loop(lambda n, y: n < {n}, lambda n, y: (n + 1, y + ({body})), (shift * 0, ({body}) * 1))[1]
scan(lambda total, y: (total + y, total * 2), ({body}) * 1, torch.stack([{body}] * 3), reverse={k})[{k}]
map_slices(lambda {x}: ({body}) * 1, torch.stack([{x}, {x} * 2]))
associative_scan(torch.add, ({body}) * 1, 0, {k}, "generic")
"""
DTYPES = [torch.float32] * 8 + [torch.float64, torch.bfloat16, torch.float16, torch.bool]
DTYPES += [torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
CHOICES = {
    "i": [*range(-2, 3), "whole"],
    "n": [1, 2, 3],
    "c": [0, 1, 2, -1, 0.5, -1.5, "whole", "real"],
    "t": DTYPES,
    "k": [False, True],
}


@functools.cache
def templates(family):
    """Each template of a family, with the tensors that it names."""
    found = [template.strip() for line in family.strip().splitlines() for template in line.split(";")]
    found = [it.replace("{a}", "{x}.numpy()").replace("{b}", "{y}.numpy()") for it in found]
    found = [f"torch.from_numpy({it})" for it in found] if family is NUMPY else found
    return [(template, re.findall("{([xyz])}", template)) for template in found]
