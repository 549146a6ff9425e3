"""Whether a curve's values and derivatives are those of the function that it came from."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from jaxfit.tracing.calls import Shape, Subject, quiet
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.differences import difference
from jaxfit.tracing.forms import Outputs, Region
from jaxfit.tracing.host import with_entry

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LAST_DIGITS = 1e-14  # of the whole curve: a quick test, which nearly every check passes
ROUNDING = 1e-12  # of a value: what another order of the same operations can leave
SINGLE_PRECISION = 1e-5  # of a curve's range: what arithmetic in float32 can leave
_SLOPE_ERROR = 1e-4  # of the steepest slope: well above the error of a difference
_SOLVER_SLOPE_ERROR = 2e-2  # where an adaptive solver may run
_LONG_STEP = 0.02
_SOLVER_ERROR = 1e-4  # of a curve's range: how far other rows may move an adaptive solver
_MOST_POINTS = 1024
_SIZES_APART = 4
_MOST_LANES = 16
_ENTRIES_OF_AN_ARRAY = 4


def sampled_lanes(theta: np.ndarray) -> list[int]:
    """The first and last, and then those with extreme parameters, where a twin would give out."""
    if len(theta) == 1:
        return [] if math.isnan(sum(theta[0].tolist())) else [0]
    lanes = np.flatnonzero(np.isfinite(theta).all(1))
    if len(lanes) <= _MOST_LANES:
        return lanes.tolist()
    solved = theta[lanes]
    extremes = np.stack([solved.argmin(0), solved.argmax(0)], 1).ravel()
    return list(dict.fromkeys(lanes[[0, -1, *extremes]].tolist()))[:_MOST_LANES]


def sampled_rows(
    x: np.ndarray, counted: np.ndarray | None, outputs: Outputs, rounded: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Evenly spread, with every output of each point. If `rounded`, their number is one of few."""
    points = x.shape[-1] // outputs.count
    if points <= _MOST_POINTS and not rounded:
        return x, counted
    count = min(_SIZES_APART ** math.ceil(math.log(points, _SIZES_APART)), _MOST_POINTS)
    chosen = np.arange(count) * (points - 1) // max(count - 1, 1)
    rows = (chosen + points * np.arange(outputs.count)[:, None]).ravel()
    return x[:, rows], None if counted is None else counted[rows]


def value_gap(
    curve: Curve,
    x: np.ndarray,
    theta: np.ndarray,
    wanted: np.ndarray,
    counted: np.ndarray | None,
    slack: float,
) -> float:
    """The largest difference that rounding doesn't explain, as a share of the function's range.

    It is zero if it is within `slack`, and infinite if only one of the two has a value.
    """
    got = curve.values(x, theta)
    error = got - wanted
    if error.dot(error) < _LAST_DIGITS**2 * wanted.dot(wanted) < math.inf:
        return 0.0
    rows = ~np.isnan(x).any(0) & (True if counted is None else counted)
    if (np.isfinite(got) != np.isfinite(wanted))[rows].any():
        return math.inf
    if not (rows := rows & np.isfinite(wanted)).any():
        return 0.0
    span = np.ptp(wanted[rows]) or abs(wanted[rows]).max()
    excess = abs(error) - ROUNDING * abs(wanted)
    if excess[rows].max() > slack * span and not curve.numerical:
        # Large terms that cancel leave the rounding of each.
        by_theta, by_x = curve.gradients(x, theta)
        terms = np.concatenate([by_theta * theta[:, None], by_x * x])
        excess -= ROUNDING * np.where(np.isfinite(terms), abs(terms), 0).sum(0)
    return 0.0 if excess[rows].max() <= slack * span else excess[rows].max() / span


def entries_to_check(shapes: tuple[Shape, ...]) -> np.ndarray:
    """A mask over theta, with every scalar and a few entries of each array."""
    masks = [np.zeros(math.prod(shape), bool) for shape in shapes]
    for mask in filter(len, masks):
        mask[np.linspace(0, len(mask) - 1, _ENTRIES_OF_AN_ARRAY).astype(int)] = True
    return np.concatenate(masks)


def confirmed_slopes(
    curve: Curve,
    function: Function,
    x: np.ndarray,
    theta: np.ndarray,
    region: Region,
    entries: np.ndarray,
) -> np.ndarray | None:
    """Which of these entries' derivatives the function confirms. None if it refutes any."""
    here, columns = function(x, theta), curve.gradients(x, theta)[0]
    tolerance = _SOLVER_SLOPE_ERROR if curve.fragile else _SLOPE_ERROR
    confirmed = np.zeros_like(entries)
    for j in np.flatnonzero(entries).tolist():
        moved = partial(with_entry, partial(function, x), theta, j)
        found = difference(moved, here, theta[j], region.lower[j], region.upper[j])
        if curve.fragile:  # A solver's steps move with the parameters, which JAX rightly ignores.
            longer = np.clip(theta[j] * (1 + _LONG_STEP), region.lower[j], region.upper[j])
            chord = (moved(longer) - here) / (longer - theta[j])
            found = found.but(doubt=found.doubt + 3 * abs(chord - found.slope).max())
        rows = np.isfinite(found.slope) & np.isfinite(columns[j])
        slope, doubt, claimed = found.slope[rows], found.doubt[rows], columns[j, rows]
        if slope.any():
            # A corner shows in its own row's doubt, and noise in that of most rows.
            allowed = tolerance * abs(slope).max() + doubt + 10 * np.median(doubt)
            if (abs(claimed - slope) > allowed).any():
                return None
            confirmed[j] = True
    return confirmed


@np.errstate(all="ignore")
def rows_are_independent(subject: Subject, x: np.ndarray, theta: np.ndarray) -> bool:
    """Whether the function gives a row the same value in any subset of the rows."""
    outputs = subject.outputs
    points = outputs.points(x)
    points = points[:, ~np.isnan(points).any(0)]
    random, n = np.random.default_rng(0), points.shape[1]

    def at(rows: np.ndarray) -> np.ndarray:
        with quiet:
            return subject(outputs.repeated(points[:, rows]), theta).reshape(outputs.count, -1)

    every = np.arange(n)
    some = np.sort(random.permutation(n)[: n // 2 + 1])
    try:
        whole = at(every)
        finite = np.ma.masked_invalid(whole)
        allowed = _SOLVER_ERROR * finite.ptp(1) + ROUNDING * abs(finite).max(1)
        for rows in (every[n // 3 :], every[: n - n // 3], some):
            if (abs(at(rows) - finite[:, rows]) > allowed[:, None]).any():
                return False
    except Exception:  # It needs these very rows.
        return False
    return True
