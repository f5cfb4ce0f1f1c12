"""Fit the polynomials of the vector math, and print `src/fuseline/cpu/math/coefficients.py`.

Each is the weighted minimax polynomial, by the Remez exchange on a grid.
"""

import itertools

import numpy as np
from mpmath import atan, atanh, cos, erf, erfc, exp, expm1, ln2, lu_solve, mp, mpf, pi, root, sin, sqrt, tanh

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


def main():
    print('"""Weighted minimax polynomials, lowest power first. `tools/fit_polynomials.py` writes this file."""\n')
    print("from fuseline.ir.types import FLOAT32, FLOAT64")
    for name, meaning, function, weight, (low, high), degrees, fixed in TABLES:
        print(f"\n# {meaning}\n{name} = {{")
        for dtype, degree in zip((np.float32, np.float64), degrees, strict=True):
            if degree is not None:
                coefficients = fit(function, weight, mpf(low), mpf(high), degree, dtype, fixed)
                print(f"    {dtype.__name__.upper()}: ({', '.join(map(str, coefficients))}),")
        print("}")


if __name__ == "__main__":
    main()
