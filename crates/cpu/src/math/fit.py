"""Writes coefficients.rs: `python fit.py > coefficients.rs && cargo fmt`.

Each polynomial is a weighted least-squares fit at Chebyshev nodes, of the least degree that meets its tolerance.
The weight turns the polynomial's error into the relative error of the function that uses it.
"""

import struct
from itertools import count

import mpmath as mp

mp.mp.dps = 80
NODES = 96


def fit(function, weight, low, high, tolerance):
    xs = [low + (high - low) * (1 + mp.cos(mp.pi * (k + 0.5) / NODES)) / 2 for k in range(NODES)]
    weights = [weight(x) for x in xs]
    wanted = mp.matrix([function(x) * w for x, w in zip(xs, weights, strict=True)])
    for terms in count(2):
        powers = mp.matrix([[w * x**k for k in range(terms)] for x, w in zip(xs, weights, strict=True)])
        coefficients = mp.lu_solve(powers.T * powers, powers.T * wanted)
        if mp.norm(powers * coefficients - wanted, mp.inf) < tolerance:
            return [float(c) for c in coefficients]


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def polynomials(erf_limit):
    half_ln2 = mp.log(2) / 2 * 1.001
    yield (
        "EXP",
        "`expm1(r) = r + r² P(r)` for `|r| <= ln(2) / 2`",
        (lambda r: (mp.expm1(r) - r) / r**2, lambda r: abs(r**2 / mp.expm1(r)), -half_ln2, half_ln2),
    )
    yield (
        "LOG",
        "`2 atanh(s) = 2s + s³ P(s²)` for `|s| <= 3 - 2√2`",
        (of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3), lambda z: z / 2, 0, (3 - 2 * mp.sqrt(2)) ** 2),
    )
    yield (
        "SIN",
        "`sin(r) = r + r³ P(r²)` for `|r| <= π / 4`, with a margin",
        (of_square(lambda r: (mp.sin(r) - r) / r**3), of_square(lambda r: r**3 / mp.sin(r)), 0, 0.8**2),
    )
    yield (
        "COS",
        "`cos(r) = 1 + r² P(r²)` for the same `r`",
        (of_square(lambda r: (mp.cos(r) - 1) / r**2), of_square(lambda r: r**2 / mp.cos(r)), 0, 0.8**2),
    )
    yield (
        "ERF",
        "`erf(x) = -expm1(x P(x))` from 0 to where it rounds to 1",
        (lambda x: mp.log(mp.erfc(x)) / x, lambda x: x * mp.erfc(x) / mp.erf(x), 0, erf_limit),
    )


def single(value):
    return struct.unpack("f", struct.pack("f", value))[0]


print("//! Written by `fit.py`. Coefficients start from the constant term, for `f32` and then for `f64`.")
print("#![allow(clippy::approx_constant)]")
for (name, meaning, narrow), (_, _, wide) in zip(polynomials(4), polynomials(6), strict=True):
    narrow, wide = [single(c) for c in fit(*narrow, 2.0**-25)], fit(*wide, 2.0**-54)
    print(f"\n/// {meaning}.\npub const {name}: [&[f64]; 2] = [&{narrow}, &{wide}];")
