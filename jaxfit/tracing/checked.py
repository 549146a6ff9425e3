"""From a function to a curve that is known to agree with it: a trace, or else the host."""

import math
import re
import time
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache, partial

import jax
import numpy as np

from jaxfit.errors import ModelError, printable
from jaxfit.records import Record
from jaxfit.tracing.calls import Shape, Subject, quiet
from jaxfit.tracing.capture import Copy, is_library_frame
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Outputs, Region
from jaxfit.tracing.host import HostCurve, along, difference
from jaxfit.tracing.program import FixedProgram, Program, holds_at
from jaxfit.tracing.trace import trace
from jaxfit.tracing.translate import OutOfStepsError, Supervision, Translation

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LAST_DIGITS = 1e-14  # of the whole curve: a quick test, which nearly every check passes
ROUNDING = 1e-12  # of a value: what another order of the same operations can leave
SINGLE_PRECISION = 1e-5  # of a curve's range: what arithmetic in float32 can leave
_SLOPE_ERROR = 1e-4  # of the steepest slope: well above the error of a difference
_SOLVER_SLOPE_ERROR = 2e-2  # where an adaptive solver may run
_LONG_STEP = 0.02
_CHORD_ERROR = 2e-3  # of the steepest slope, over such a step to each side
_NOISY = 4  # times the change that rounding was seen to make
_SOLVER_ERROR = 1e-4  # of a curve's range: how far other rows may move an adaptive solver
_GLOBAL_ERROR, _WORST_SOLVER = 100, 0.1  # times its tolerance, and at most: how far SciPy may stray
_PRECISE_SLACK = 1e-4  # where SciPy has been told to be precise
_MOST_POINTS = 1024
_SIZES_APART = 4
_MOST_LANES = 16
_ENTRIES_OF_AN_ARRAY = 4
_FUNCTIONS_KEPT = 256
_SIZES_KEPT = 256  # for a function whose rows mix, which is traced for each number of them
_MOST_FIXED = 3  # traces with a fixed x; if each fit has its own, Python is the quicker
_COMPILING = 0.02  # seconds: a call of a JAX function that takes longer has compiled something
_SLOW_CALLS = 3  # the first may be slow because it is the first
_ADJOINT = ". Give diffeqsolve adjoint=diffrax.ForwardMode(), and a right-hand side in jax.numpy"
_DIFFERS = "JAX's version of it gives other values or derivatives than the function itself"


class Origin(Enum):
    """Where a curve came from, in the order in which they are tried."""

    CACHED = auto()
    NEW = auto()
    HOST = auto()  # a frozen copy runs in Python
    LIVE = auto()  # the function itself does, since its copy behaves differently


@dataclass(eq=False)
class Trace:
    """A function's trace, or what stopped it, and what checks have learnt of it so far."""

    curve: Curve | None
    obstacle: str  # what stopped it, or else what to say if it proves wrong
    unchecked: np.ndarray | None  # the entries of theta whose derivatives are yet to be confirmed
    is_pure_jax: bool = False  # nothing was translated, and any change would change its key
    uses_jax: bool = False  # so each of its operations compiles for each number of rows
    may_hang: bool = False  # it calls solve_ivp
    slack: float = 1e-14  # the gap from the function that isn't a change in it
    slow_calls: int = 0

    @property
    def is_trusted(self) -> bool:
        """Whether to spare a function that compiles anew at each call, as one with a scan may."""
        return self.is_pure_jax and self.slow_calls >= _SLOW_CALLS


@lru_cache(maxsize=_FUNCTIONS_KEPT)
def _shelf(key: Hashable) -> dict[int | bytes | None, Trace]:
    """A function's traces, by their number of rows or their fixed x. A pointwise one's is None."""
    return {}


@dataclass(frozen=True)
class Checked(Record):
    """A curve, with the function to check it against."""

    subject: Subject
    key: Hashable  # equal for subjects that seem to behave alike
    x: np.ndarray
    region: Region
    curve: Curve
    origin: Origin
    obstacle: str
    trace: Trace

    def on(self, x: np.ndarray) -> "Checked":
        """For another x, which may have another number of rows."""
        is_alike = x.shape == self.x.shape and holds_at(self.curve, x)
        if self.curve.pointwise or self.curve.numerical or is_alike:
            return self
        return find_curve(self.subject, self.key, x, self.region)

    def matches(self, x: np.ndarray, theta: np.ndarray, live: np.ndarray | None = None) -> bool:
        """Whether it is the function, at some of these lanes. If not, its trace is forgotten."""
        if self.subject.plain or (self.trace.is_trusted and not self.curve.numerical):
            return True
        subject, slack = self.subject, self.trace.slack
        if self.trace.may_hang and self.origin is not Origin.LIVE:
            # A loose tolerance could hide a fault in a new trace, or be the only fault.
            is_precise = self.origin is Origin.NEW and slack > SINGLE_PRECISION
            subject = subject.but(function=Supervision(subject.function, is_precise).value)
            slack = _PRECISE_SLACK if is_precise else slack
        if self._agrees_with(subject, x, theta, live, slack):
            return True
        copy = Copy(self.subject.function)
        subject = self.subject.but(function=copy.value)
        if copy.unwrapped_jit and self._agrees_with(subject, x, theta, live, slack):
            return True
        _shelf(self.key).clear()
        return False

    def verify(self, x: np.ndarray, theta: np.ndarray) -> "Checked":
        """This, or the first of its fallbacks that matches at one x and these lanes' theta."""
        return self if self.matches(x[None], theta) else self.fallback(x).verify(x, theta)

    def fallback(self, x: np.ndarray) -> "Checked":
        """The next thing to try, after a mismatch."""
        _shelf(self.key).clear()
        if self.origin is Origin.CACHED:
            return find_curve(self.subject, self.key, x, self.region)
        if self.origin is Origin.LIVE:
            raise ModelError(
                "The model gives different values each time that it is called with the same "
                "arguments. Take out its random numbers, or whatever else it changes as it runs."
            )
        origin = Origin.HOST if self.origin is Origin.NEW else Origin.LIVE
        curve = _host_curve(self.subject, x, self.region, origin)
        return self.but(x=x, curve=curve, origin=origin, obstacle=self.trace.obstacle)

    @np.errstate(all="ignore")
    def _agrees_with(
        self,
        subject: Subject,
        x: np.ndarray,
        theta: np.ndarray,
        live: np.ndarray | None,
        slack: float,
    ) -> bool:
        known = self.trace
        if not holds_at(self.curve, x):
            return False
        for order, lane in enumerate(sample_lanes(theta)):
            rows, counted = x[lane % len(x)], None if live is None else live[lane % len(live)]
            if self.curve.pointwise:
                rows, counted = sample_rows(rows, counted, subject.outputs, known.uses_jax)
            rows, at = np.asarray(rows, float), np.asarray(theta[lane], float)
            started = time.perf_counter()
            try:
                wanted = self._call(subject, rows, at)
            except OutOfStepsError:  # It has no answer to compare with.
                continue
            known.slow_calls += time.perf_counter() - started > _COMPILING
            if gap := measure_gap(self.curve, rows, at, wanted, counted, slack):
                # An old trace may have missed a small change. A new one differs by precision alone.
                if self.origin is not Origin.NEW or not gap <= SINGLE_PRECISION:
                    return False
                known.slack = slack = min(30 * gap, SINGLE_PRECISION)
            if order == 0 and not self._slopes_agree(subject, rows, at):
                return False
            if known.is_trusted and not self.curve.numerical:
                break
        return True

    def _slopes_agree(self, subject: Subject, x: np.ndarray, theta: np.ndarray) -> bool:
        known, region = self.trace, self.region
        unchecked = known.unchecked  # Another thread may finish the check meanwhile.
        if unchecked is None or self.curve.numerical:
            return True
        # At a bound there may be a corner, and only one side to see it from.
        entries = unchecked & (region.lower < theta) & (theta < region.upper)
        if not entries.any():
            return True
        # SciPy's solvers are too noisy to difference. Ours shows a switch that its slopes miss.
        is_dear = (known.slow_calls and known.is_pure_jax) or self.curve.tolerance
        function = self.curve.values if is_dear else partial(self._call, subject)
        with quiet:
            confirmed = confirm_slopes(self.curve, function, x, theta, region, entries)
        if confirmed is not None:
            left = unchecked & ~confirmed
            known.unchecked = left if left.any() else None
        return confirmed is not None

    def _call(self, subject: Subject, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        if not self.curve.numerical:
            try:
                return subject(x, theta)
            except OutOfStepsError:
                raise
            except Exception:
                pass  # It may refuse a NaN in x, or warn where warnings are errors.
        return HostCurve(subject, x, self.region).evaluate(x, theta)


def find_curve(subject: Subject, key: Hashable, x: np.ndarray, region: Region) -> Checked:
    """The best curve for a function, from the cache if `key` has been seen. x is one lane's."""
    shelf, origin = _shelf(key), Origin.CACHED
    known = shelf.get(None) or shelf.get(x.shape[-1]) or shelf.get(x.tobytes())
    if known is None:
        if len(shelf) >= _SIZES_KEPT:
            shelf.clear()
        may_fix_x = sum(isinstance(label, bytes) for label in shelf) < _MOST_FIXED
        known, origin = _try_tracing(subject, x, may_fix_x), Origin.NEW
        if isinstance(known.curve, Program):
            known.curve.backend = region.backend
        label = x.tobytes() if isinstance(known.curve, FixedProgram) else x.shape[-1]
        shelf[None if known.curve and known.curve.pointwise else label] = known
    curve = known.curve
    if curve is None:
        curve, origin = _host_curve(subject, x, region, Origin.HOST), Origin.HOST
    return Checked(
        subject, key, x, region, curve, origin, "" if known.curve else known.obstacle, known
    )


def _try_tracing(subject: Subject, x: np.ndarray, may_fix_x: bool) -> Trace:
    copy = Translation(subject.function)
    attempt = partial(trace, copy.value, subject.form, subject.shapes, x, subject.outputs)
    curve, obstacle = None, ""
    try:
        curve = attempt(subject.plain)
    except Exception as error:
        # Whatever it was, a plain call either works or shows the real fault.
        obstacle = _explain_obstacle(error)
    if curve is None and copy.solvers and may_fix_x:  # In Python, it would be very slow.
        supervised = subject.but(function=Supervision(subject.function).value)
        far = np.full(sum(map(math.prod, subject.shapes)), np.inf)
        elsewhere = HostCurve(supervised, x, Region(far * np.nan, -far, far))
        with suppress(Exception):
            curve = attempt(elsewhere=elsewhere)
    names = copy.walk.names
    advice = _ADJOINT if "diffeqsolve" in names and "ForwardMode" not in names else ""
    known = Trace(
        curve, (_DIFFERS if curve else obstacle) + advice, entries_to_check(subject.shapes)
    )
    known.uses_jax, known.may_hang = copy.has_met_jax, "solve_ivp" in copy.solvers
    known.is_pure_jax = bool(curve) and copy.walk.is_complete and not copy.has_used_twins
    if curve and curve.tolerance:
        known.slack = np.clip(_GLOBAL_ERROR * curve.tolerance, SINGLE_PRECISION, _WORST_SOLVER)
    return known


def _host_curve(subject: Subject, x: np.ndarray, region: Region, origin: Origin) -> HostCurve:
    if origin is Origin.LIVE:
        curve = HostCurve(subject, x, region)
        curve.require_an_answer()
        return curve
    curve = HostCurve(subject.but(function=Supervision(subject.function).value), x, region)
    try:
        curve.require_an_answer()
    except ModelError:
        return _host_curve(subject, x, region, Origin.LIVE)  # The copy may be at fault.
    return curve


def _explain_obstacle(error: Exception) -> str:
    """What stopped a trace, in terms of the user's own code."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [i for i, (frame, _) in enumerate(frames) if not is_library_frame(frame)]
    called = [frame for frame, _ in frames[own[-1] + 1 :]] if own else []
    packages = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in called)
    foreign = [(m, name) for m, name in packages if not re.match(r"jax(fit|lib)?\b", m)]
    if isinstance(error, NotImplementedError) and str(error).startswith("it"):
        reason = str(error)
    elif foreign:
        module, name = foreign[0]
        reason = f"JAX has no version of {module.partition('._')[0]}'s {name}"
    elif isinstance(error, jax.errors.TracerBoolConversionError):
        reason = "an `if` or a loop depends on x or a parameter, where `where` could be traced"
    elif isinstance(error, jax.errors.NonConcreteBooleanIndexError) or "immutable" in str(error):
        reason = "it picks or assigns parts of an array, where `where` could be traced"
    elif isinstance(error, jax.errors.JAXTypeError) or "with a sequence" in str(error):
        reason = "it hands x or a parameter to code that takes only plain numbers or arrays"
    else:
        first_line = str(error).partition("\n")[0]
        reason = f"JAX raised {type(error).__name__}: {first_line:.120}"
    if not own:
        return printable(reason)
    (place,) = traceback.StackSummary.extract([frames[own[-1]]])
    line = f": {place.line:.80}" if place.line else ""
    return printable(f"{reason} (in {place.name}, line {place.lineno}{line})")


def sample_lanes(theta: np.ndarray) -> list[int]:
    """The first and last, and then those with extreme parameters, where a twin would give out."""
    if len(theta) == 1:
        return [] if math.isnan(sum(theta[0].tolist())) else [0]
    lanes = np.flatnonzero(np.isfinite(theta).all(1))
    if len(lanes) <= _MOST_LANES:
        return lanes.tolist()
    solved = theta[lanes]
    extremes = np.stack([solved.argmin(0), solved.argmax(0)], 1).ravel()
    return list(dict.fromkeys(lanes[[0, -1, *extremes]].tolist()))[:_MOST_LANES]


def sample_rows(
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


def measure_gap(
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
    span += bool(curve.tolerance) * abs(wanted[rows]).max() / 10  # A solver's error is relative.
    excess = abs(error) - ROUNDING * abs(wanted)
    if excess[rows].max() > slack * span and not curve.numerical:
        # Large terms that cancel leave the rounding of each.
        by_theta, by_x = curve.gradients(x, theta)
        terms = np.concatenate([by_theta * theta[:, None], by_x * x])
        excess -= ROUNDING * np.where(np.isfinite(terms), abs(terms), 0).sum(0)
        # Where their derivatives cancel too, only a change in the last digits shows it.
        nearby = theta * (1 + _LAST_DIGITS * np.random.default_rng(0).normal(size=(4, len(theta))))
        excess -= _NOISY * np.nan_to_num(abs(curve.values(x, nearby) - got), posinf=0).max(0)
    return 0.0 if excess[rows].max() <= slack * span else excess[rows].max() / span


def entries_to_check(shapes: tuple[Shape, ...]) -> np.ndarray:
    """A mask over theta, with every scalar and a few entries of each array."""
    masks = [np.zeros(math.prod(shape), bool) for shape in shapes]
    for mask in filter(len, masks):
        mask[np.linspace(0, len(mask) - 1, _ENTRIES_OF_AN_ARRAY).astype(int)] = True
    return np.concatenate(masks)


def confirm_slopes(
    curve: Curve,
    function: Function,
    x: np.ndarray,
    theta: np.ndarray,
    region: Region,
    entries: np.ndarray,
) -> np.ndarray | None:
    """Which of these entries' derivatives the function confirms. None if it refutes any."""
    here, columns = function(x, theta), curve.linearised(x, theta)[1:]
    tolerance = _SOLVER_SLOPE_ERROR if curve.fragile else _SLOPE_ERROR
    confirmed = np.zeros_like(entries)
    for j in np.flatnonzero(entries).tolist():
        moved = along(partial(function, x), theta, j)
        lower, upper = region.lower[j], region.upper[j]
        found = difference(moved, here, theta[j], lower, upper)
        if curve.fragile:  # A solver's steps move with the parameters, which JAX rightly ignores.
            longer = np.clip(theta[j] * (1 + _LONG_STEP), lower, upper)
            chord = (moved(longer) - here) / (longer - theta[j])
            found = found.but(doubt=found.doubt + 3 * abs(chord - found.slope).max())
        rows = np.isfinite(found.slope) & np.isfinite(columns[j])
        slope, doubt, claimed = found.slope[rows], found.doubt[rows], columns[j, rows]
        if slope.any():
            # A corner shows in its own row's doubt, and noise in that of most rows.
            allowed = tolerance * abs(slope).max() + doubt + 10 * np.median(doubt)
            confirmed[j] = not (abs(claimed - slope) > allowed).any()
        if slope.any() and not confirmed[j]:  # Rounding can spoil a short step, but not a long one.
            ends = np.clip(theta[j] * (1 + _LONG_STEP * np.array([-1, 1])), lower, upper)
            chord = ((moved(ends[1]) - moved(ends[0])) / (ends[1] - ends[0]))[rows]
            if not (abs(claimed - chord) <= _CHORD_ERROR * abs(chord).max()).all():
                return None
    return confirmed


@np.errstate(all="ignore")
def rows_are_independent(subject: Subject, x: np.ndarray, theta: np.ndarray) -> bool:
    """Whether the function gives a row the same value in some subsets of the rows, and alone."""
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
        alone = np.argsort(whole[0])[[[0], [n // 2], [-1]]]  # where no spacing or maximum survives
        for rows in (every[n // 3 :], every[: n - n // 3], some, *alone):
            if (abs(at(rows) - finite[:, rows]) > allowed[:, None]).any():
                return False
    except Exception:  # It needs these very rows.
        return False
    return True
