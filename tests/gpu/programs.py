"""Programs that between them need each form of kernel, and each operation on elements."""

import torch


def on_floats(x):
    names = "abs neg floor ceil trunc round sqrt exp expm1 log log1p sin cos tanh erf".split()
    y = x.flip(0)
    return [getattr(x, name)() for name in names], x / y, x**y, x.fmod(y + 1), x.copysign(-y), x.maximum(y), x < y


def on_integers(x, y):
    return (
        x * x - y,
        -x,
        ~x,
        x // 3,
        x % torch.full_like(x, 5),
        x << y,
        x >> y,
        x.minimum(y),
        x.amax(),
        x.argmin(),
        x.bool() ^ y.bool(),
    )


def rows(x):
    return x.sum(1), x.amax(1), x.argmin(1), x.softmax(1), (x > 3).any(1)


def columns(x):
    return x.sum(0), x.amin(0), x.argmax(0), x.log_softmax(0)


def scatters(x):
    ids = (x[:, 0].nan_to_num(0, 0, 0).abs() * 3).long().clamp(max=6)
    table = torch.zeros(7, x.shape[1], device=x.device).index_add(0, ids, x.nan_to_num(0, 0, 0))
    return table, table[ids], torch.zeros_like(x).scatter(1, ids[:, None], 2.0)


FORMS = {
    "held rows": (rows, (37, 300)),
    "looped rows": (rows, (5, 5000)),
    "split rows": (rows, (4, 33000)),
    "columns": (columns, (150, 70)),
    "split columns": (columns, (1100, 40)),
    "whole": (lambda x: (x[4:].t().square().sum(), x[4:, 1:].argmax(), (x[4:6] / 9 + 1).prod()), (700, 50)),
    "transpose": (lambda x: x.t().contiguous() * 2, (70, 50)),
    "scatters": (scatters, (900, 40)),
}
