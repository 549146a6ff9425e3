"""Tests of the residuals against the declared noise: the sums that they need, and their scores.

A kernel adds up the sums in its pass over the rows, in any order and in any number of parts. A
score is about standard normal if the noise is as declared. All of it serves both NumPy and JAX.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxfit.problem.counts import Counts
from jaxfit.problem.data import Rows
from jaxfit.problem.likelihoods import namespace

Values = Any  # an entry for each lane: in JAX, NumPy or native code, or one lane's plain number
MOST_PREDICTORS = 6  # that are tested for a trend; each costs a pass four more operations
_RESOLVED = 1e3  # epsilons of a sum of squares, below which a variance made from it is round-off
_LEVERAGE_BIAS = 0.8  # how far fitting lowers a correlation, per unit of its key's skewness / n
_ROUGH = 2.5  # along a sorted x, a Jacobian's columns have a lag-1 correlation near 1 - this p / n
_ALIKE = 0.8  # the correlation of s between two rows, over the square of that of r


class TrendSums(NamedTuple):
    """Sums of s = sqrt|r|, which is nearly normal. f is the curve's size and d is a predictor.

    f and d are measured from their values in the first row, so that an offset costs no digits.
    """

    s: Values
    ss: Values
    sf: Values
    f: tuple[Values, Values, Values]  # to the powers 1, 2 and 3
    sd: tuple[tuple[Values, Values], ...]  # s d and s d^2, for each predictor


class Pearson(NamedTuple):
    """A statistic for counts that is about chi-square, however small their means."""

    chi_square: Values
    dof: Values


def finite_or_zero(first: Values) -> Values:
    """An origin, from a first row that may have been left out."""
    return namespace(first).where(abs(first) < np.inf, first, 0)


def sum_scatter(
    s: Values, f: Values, offsets: Sequence[Values], total: Callable[..., Values]
) -> TrendSums:
    """`total` sums the product of its arguments over the rows. Rows that don't count are zero."""
    square = f * f
    by_predictor = tuple((total(s, d), total(s, d * d)) for d in offsets)
    powers = total(f), total(square), total(square, f)
    return TrendSums(total(s), total(s, s), total(s, f), powers, by_predictor)


def sum_powers(
    offsets: Sequence[Values], total: Callable[..., Values]
) -> tuple[tuple[Values, ...], ...]:
    """The first four of each predictor, which no step changes."""
    squared = ((d, d * d) for d in offsets)
    return tuple((total(d), total(d, d), total(dd, d), total(dd, dd)) for d, dd in squared)


def pearson_terms(likelihood: Counts, mean: Array, rows: Rows) -> Pearson:
    """Each row's (e^2 - V - V'e) / (V + V'^2), plus half its variance, where e = y - mean.

    The numerator is the score for extra variance (Dean, 1992). The denominator makes it Pearson's
    term for a large count, and keeps a rare event from outweighing all the other rows.
    """
    linear, quadratic = (a * rows.weight**-2 for a in likelihood.variance_coefficients(rows))
    variance, slope = mean * (linear + quadratic * mean), linear + 2 * quadratic * mean
    error, inverse = rows.y - mean, 1 / (variance + slope * slope)
    dof = (variance * inverse) ** 2 * (1 + quadratic)
    return Pearson((error * (error - slope) - variance) * inverse + dof, dof)


def score_serial(
    correlation: Values, pairs: Values, rows: Values, dof: Values, is_sorted: bool
) -> Values:
    """For the lag-1 correlation r of the residuals, whose mean is as in Durbin and Watson (1950).

    `pairs` is the sum of the squared products of neighbours, over the squared rss. It shows when
    a few rows carry the correlation, as with rare counts or uneven noise.
    """
    xp, fitted = namespace(correlation), rows - dof
    smooth = expect_smoothness(fitted, rows) * is_sorted
    bias = xp.minimum(fitted, 1 + smooth * (fitted - 1)) / rows
    effective = xp.minimum(rows, (1 + 2 * correlation**2) / pairs)
    unbiased = (correlation + bias) / (1 + bias * correlation)  # A shift of Fisher's transform.
    return _score_correlation(unbiased, effective + 1)


def expect_smoothness(parameters: Values, rows: Values) -> Values:
    """The lag-1 correlation that `score_serial` takes a Jacobian's columns to have."""
    return namespace(rows).maximum(1 - _ROUGH * parameters / rows, 0)


def score_trends(
    scatter: TrendSums,
    powers: Sequence[Sequence[Values]],
    rows: Values,
    dof: Values,
    correlation: Values,
) -> list[Values]:
    """For the correlation of s with f, and then with each predictor and with its square.

    This is Glejser's test (1969), studentised as by Koenker (1981), so heavy tails don't raise it.
    Residuals with a lag-1 `correlation` count as fewer.
    """
    xp, share = namespace(rows), 1 / rows
    least = _RESOLVED * float(xp.finfo(rows.dtype).eps)
    alike = xp.maximum(correlation, 0) ** 2
    effective = ((rows + dof) / 2 - 2) * (1 - alike) / (1 + (2 * _ALIKE - 1) * alike)
    mean_s = scatter.s * share
    variance_s = scatter.ss * share - mean_s**2

    def score(
        covariance: Values, variance: Values, size: Values, third: Values | float = 0.0
    ) -> Values:
        # Rows at the far end of a skewed key have high leverage, and so small residuals.
        bias = _LEVERAGE_BIAS * share * third / variance * xp.sqrt(variance_s)
        r = (covariance + bias) / xp.sqrt(variance * variance_s)
        is_known = (variance > least * size) & (variance_s > least * mean_s**2)
        return xp.where(is_known, _score_correlation(r, effective), 0)

    def score_line(
        product: Values, first: Values, second: Values, third: Values
    ) -> tuple[Values, Values, Values, Values]:
        """With the covariance, and the key's second and third central moments."""
        mean = first * share
        covariance, variance = product * share - mean * mean_s, second * share - mean**2
        skew = third * share - mean * (3 * variance + mean**2)
        skew = xp.where(variance**3 > least**2 * mean**6, skew, 0)
        return score(covariance, variance, mean**2, skew), covariance, variance, skew

    scores = [score_line(scatter.sf, *scatter.f)[0]]
    for (sd, sdd), (d1, d2, d3, d4) in zip(scatter.sd, powers, strict=True):
        line, covariance, variance, skew = score_line(sd, d1, d2, d3)
        slope = skew / variance + 2 * d1 * share  # of d^2 on d, which is taken out of it
        bowl_variance = d4 * share - (d2 * share) ** 2 - slope**2 * variance
        bowl_covariance = (sdd - d2 * mean_s) * share - slope * covariance
        scores += [line, score(bowl_covariance, bowl_variance, d4 * share)]
    return scores


def _score_correlation(r: Values, dof: Values) -> Values:
    """The root of the likelihood ratio, -dof log(1 - r^2), by its first Pade approximant."""
    return r * namespace(r).sqrt(dof / (1 - r * r / 2))
