"""Fit the polynomials of the vector math, and print `src/fuseline/codegen/math/coefficients.py`.

With the argument `special`, print `special_coefficients.py` instead.

Each is the weighted minimax polynomial, by the Remez exchange on a grid.
"""

import itertools
import sys

import numpy as np
from mpmath import (
    atan,
    atanh,
    cos,
    digamma,
    erf,
    erfc,
    erfinv,
    exp,
    expm1,
    findroot,
    ln2,
    log,
    loggamma,
    lu_solve,
    mp,
    mpf,
    pi,
    root,
    sin,
    sqrt,
    tanh,
)

mp.dps = 60
GRID = 500


def minimax(points, values, weights, powers):
    """The coefficients of `powers` that make the largest weighted error least."""
    rows = [[weight * x**power for power in powers] for x, weight in zip(points, weights, strict=True)]
    count = len(powers) + 1
    chosen = [(2 * place + 1) * GRID // (2 * count) for place in range(count)]
    for _ in range(20):
        # Powers that lack the constant change sign together at zero, and the alternation with them.
        signs = [-1 if points[at] ** powers[0] < 0 else 1 for at in range(GRID)]
        system = [[*rows[at], (-1) ** place * signs[at]] for place, at in enumerate(chosen)]
        *found, _ = lu_solve(system, [values[at] * weights[at] for at in chosen])
        errors = [signs[at] * (mp.fdot(rows[at], found) - values[at] * weights[at]) for at in range(GRID)]
        runs = itertools.groupby(range(GRID), key=lambda at: errors[at] > 0)
        peaks = [max(run, key=lambda at: abs(errors[at])) for _, run in runs]
        while len(peaks) > count:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if peaks == chosen or len(peaks) < count:
            break
        chosen = peaks
    return found


def fit(function, weight, low, high, degree, dtype, fixed=()):
    points = [(low + high + (low - high) * cos(pi * (at + 0.5) / GRID)) / 2 for at in range(GRID)]
    values = [function(x) - sum(value * x**power for power, value in enumerate(fixed)) for x in points]
    found = minimax(points, values, list(map(weight, points)), range(len(fixed), degree + 1))
    return [dtype(float(value)) for value in (*fixed, *found)]


def of_square(function):
    return lambda z: function(sqrt(z))


def normal_tail(a):
    return erfc(a / sqrt(2)) / 2


HALF_LN2 = ln2 / 2 * mpf("1.001")
LOG_LIMIT = (3 - 2 * sqrt(2)) ** 2
EIGHTH_TURN_SQUARED = (pi / 4) ** 2

# Name, what it approximates, that function, its weight, the range, float32's and float64's degree, fixed coefficients.
TABLES = (
    ("EXP", "exp(r), |r| <= ln(2) / 2", exp, lambda r: exp(-r), (-HALF_LN2, HALF_LN2), (5, 11), (1,)),
    (
        "EXPM1",
        "(expm1(r) - r) / r^2, |r| <= ln(2) / 2",
        lambda r: (expm1(r) - r) / r**2,
        lambda r: abs(r**2 / expm1(r)),
        (-HALF_LN2, HALF_LN2),
        (4, 10),
        (),
    ),
    (
        "COTH",
        "r coth(r) / 2 in r^2, |r| <= ln(2) / 4",
        of_square(lambda r: r / tanh(r) / 2),
        lambda z: 1,
        (0, (HALF_LN2 / 2) ** 2),
        (2, 5),
        (0.5,),
    ),
    (
        "ATANH",
        "2 (atanh(s) - s) / s^3 in s^2, |s| <= 3 - 2 sqrt(2)",
        of_square(lambda s: 2 * (atanh(s) - s) / s**3),
        lambda z: z,
        (0, LOG_LIMIT),
        (2, 6),
        (),
    ),
    (
        "ATANH_TAIL",
        "2 (atanh(s) - s - s^3 / 3) / s^5 in s^2, |s| <= 3 - 2 sqrt(2)",
        of_square(lambda s: 2 * (atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z**2,
        (0, LOG_LIMIT),
        (None, 7),
        (),
    ),
    (
        "SIN",
        "sin(r) / r in r^2, |r| <= pi / 4",
        of_square(lambda r: sin(r) / r),
        lambda z: 1,
        (0, EIGHTH_TURN_SQUARED),
        (3, 6),
        (1,),
    ),
    ("COS", "cos(r) in r^2, |r| <= pi / 4", of_square(cos), lambda z: 1, (0, EIGHTH_TURN_SQUARED), (4, 7), (1,)),
    (
        "ATAN",
        "(atan(t) - t) / t^3 in t^2, t <= 1",
        of_square(lambda t: (atan(t) - t) / t**3),
        lambda z: z,
        (0, 1),
        (7, 19),
        (),
    ),
    (
        "ERFC_ROOT",
        "(1 - erfc(a)^(1/4)) / a, a <= 4.2",
        lambda a: (1 - root(erfc(a), 4)) / a,
        lambda a: a * max(root(erfc(a), 4) ** 3, 4e-6) / erf(a),  # The floor makes erf reach exactly 1.
        (0, 4.2),
        (9, None),
        (),
    ),
    ("ERF", "erf(a) / a in a^2, a <= 1", of_square(lambda a: erf(a) / a), lambda z: 1, (0, 1), (None, 11), ()),
    (
        "ERFC_SCALED",
        "erfc(a) exp(a^2) in t = (a - 1) / (a + 3), 1 <= a <= 6",
        lambda t: erfc(a := (1 + 3 * t) / (1 - t)) * exp(a**2),
        lambda t: exp(-(((1 + 3 * t) / (1 - t)) ** 2)),
        (0, mpf(5) / 9),
        (None, 13),
        (),
    ),
    (
        "NORMAL_TAIL_ROOT",
        "Phi(-a)^(1/4), a <= 6",
        lambda a: root(normal_tail(a), 4),
        lambda a: root(normal_tail(a), 4) ** 3 * min(max(a, 0.3), 1),
        (0, 6),
        (8, None),
        (),
    ),
)


def relative(name, meaning, function, limits, degrees):
    return name, meaning, function, lambda x: 1 / abs(function(x)), limits, degrees, ()


def erfcx_excess(q):
    a = 2 * (1 + q) / (1 - q)
    return (1 + 2 * a) * erfc(a) * exp(a**2) - 1


def erfinv_ratio(w):
    y = sqrt(-expm1(-w))
    return erfinv(y) / y


def erfinv_tail(w):
    complement = exp(-w) / (1 + sqrt(-expm1(-w)))
    return findroot(lambda x: log(erfc(x) / complement), sqrt(w)) / sqrt(w) - 1


def of_logarithm(function):
    return lambda u: function(2 * exp(u))


DIGAMMA_ROOT = findroot(digamma, 1.5)
MIDDLE = (-log(4), log(4))
SPECIAL_TABLES = (
    (
        "ERFCX",
        "(1 + 2a) erfcx(a) - 1 in q = (a - 2) / (a + 2), a >= 0",
        erfcx_excess,
        lambda q: 1,
        (-1, 1),
        (12, 26),
        (),
    ),
    relative(
        "ERFINV", "erfinv(y) / y in w - 2, w = -log(1 - y^2) <= 5", lambda u: erfinv_ratio(u + 2), (-2, 3), (9, 22)
    ),
    relative("NDTRI", "sqrt(2) times that", lambda u: sqrt(2) * erfinv_ratio(u + 2), (-2, 3), (9, 22)),
    (
        "ERFINV_TAIL",
        "erfinv(y) / sqrt(w) - 1 in w^(-1/4) - 0.4375, 5 <= w <= 745",
        lambda u: erfinv_tail((u + 0.4375) ** -4),
        lambda u: 1,
        (745**-0.25 - 0.4375, 5**-0.25 - 0.4375),
        (10, 38),
        (),
    ),
    relative("LGAMMA_SMALL", "lgamma(1 + x) / x, x <= 1/2", lambda x: loggamma(1 + x) / x, (0, 0.5), (7, 16)),
    relative(
        "LGAMMA",
        "lgamma(x) / ((x - 1) (x - 2)) in log(x / 2), 1/2 <= x <= 8",
        of_logarithm(lambda x: loggamma(x) / ((x - 1) * (x - 2))),
        MIDDLE,
        (9, 21),
    ),
    (
        "LGAMMA_LARGE",
        "x (lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2) in 1 / x^2, x >= 8",
        of_square(lambda r: (loggamma(1 / r) + (1 / r - 0.5) * log(r) + 1 / r - log(2 * pi) / 2) / r),
        sqrt,
        (0, 1 / 64),
        (1, 5),
        (),
    ),
    ("DIGAMMA_SMALL", "digamma(1 + x), x <= 1/2", lambda x: digamma(1 + x), lambda x: 1, (0, 0.5), (7, 17), ()),
    relative(
        "DIGAMMA",
        "digamma(x) x / (x - root) in log(x / 2), 1/2 <= x <= 8",
        of_logarithm(lambda x: digamma(x) * x / (x - DIGAMMA_ROOT)),
        MIDDLE,
        (9, 22),
    ),
    (
        "DIGAMMA_LARGE",
        "x^2 (digamma(x) - log(x) + 1 / 2x) in 1 / x^2, x >= 8",
        of_square(lambda r: (digamma(1 / r) + log(r) + r / 2) / r**2),
        lambda z: z,
        (0, 1 / 64),
        (1, 5),
        (),
    ),
    relative(
        "SIN_PI",
        "sin(pi r) / (pi r) in r^2, |r| <= 1/2",
        of_square(lambda r: sin(pi * r) / (pi * r)),
        (0, 0.25),
        (None, 8),
    ),
)


def main():
    print('"""Weighted minimax polynomials, lowest power first. `tools/fit_polynomials.py` writes this file."""\n')
    print("from fuseline.ir.types import FLOAT32, FLOAT64")
    for name, meaning, function, weight, (low, high), degrees, fixed in (
        SPECIAL_TABLES if "special" in sys.argv else TABLES
    ):
        print(f"\n# {meaning}\n{name} = {{")
        for dtype, degree in zip((np.float32, np.float64), degrees, strict=True):
            if degree is not None:
                coefficients = fit(function, weight, mpf(low), mpf(high), degree, dtype, fixed)
                print(f"    {dtype.__name__.upper()}: ({', '.join(map(str, coefficients))}),")
        print("}")


if __name__ == "__main__":
    main()
