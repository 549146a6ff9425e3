"""From a function to a curve that is known to agree with it: a trace, or else the host."""

import re
import time
import traceback
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache, partial

import jax
import numpy as np

from jaxfit.errors import ModelError, printable
from jaxfit.records import Record
from jaxfit.tracing import agreement
from jaxfit.tracing.calls import Subject, quiet
from jaxfit.tracing.capture import is_library_frame
from jaxfit.tracing.copying import Copy, frozen
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Region
from jaxfit.tracing.host import HostCurve
from jaxfit.tracing.trace import trace
from jaxfit.tracing.translate import Translation

_FUNCTIONS_KEPT = 256
_SIZES_KEPT = 256  # for a function whose rows mix, which is traced for each number of them
_COMPILING = 0.02  # seconds: a call of a JAX function that takes longer has compiled something
_SLOW_CALLS = 3  # the first may be slow because it is the first
_DIFFERS = "JAX's version of it gives other values or derivatives than the function itself"


class Stage(Enum):
    """Where a curve came from, in the order in which they are tried."""

    CACHED = auto()
    NEW = auto()
    HOST = auto()  # a frozen copy runs in Python
    LIVE = auto()  # the function itself does, since its copy behaves differently


@dataclass(eq=False)
class Trace:
    """A function's trace, or what stopped it, and what checks have learnt of it so far."""

    curve: Curve | None
    obstacle: str
    unchecked: np.ndarray | None  # the entries of theta whose derivatives are yet to be confirmed
    is_pure_jax: bool = False  # nothing was translated, and any change would change its key
    uses_jax: bool = False  # so each of its operations compiles for each number of rows
    slack: float = 1e-14  # the gap from the function that isn't a change in it
    slow_calls: int = 0

    @property
    def is_trusted(self) -> bool:
        """Whether to spare a function that compiles anew at each call, as one with a scan may."""
        return self.is_pure_jax and self.slow_calls >= _SLOW_CALLS


@lru_cache(maxsize=_FUNCTIONS_KEPT)
def _shelf(key: Hashable) -> dict[int | None, Trace]:
    """A function's traces, by their number of rows. That of a pointwise one is None."""
    return {}


@dataclass(frozen=True)
class Checked(Record):
    """A curve, with the function to check it against."""

    subject: Subject
    key: Hashable  # equal for subjects that seem to behave alike
    x: np.ndarray
    region: Region
    curve: Curve
    stage: Stage
    obstacle: str
    trace: Trace

    def on(self, x: np.ndarray) -> "Checked":
        """For another x, which may have another number of rows."""
        if self.curve.pointwise or self.curve.numerical or x.shape == self.x.shape:
            return self
        return checked(self.subject, self.key, x, self.region)

    def matches(self, x: np.ndarray, theta: np.ndarray, live: np.ndarray | None = None) -> bool:
        """Whether it is the function, at some of these lanes. If not, its trace is forgotten."""
        if self.subject.plain or (self.trace.is_trusted and not self.curve.numerical):
            return True
        if self._agrees_with(self.subject, x, theta, live):
            return True
        copy = Copy(self.subject.function)
        unjitted = self.subject.but(function=copy.value)
        if copy.unwrapped_jit and self._agrees_with(unjitted, x, theta, live):
            return True
        _shelf(self.key).clear()
        return False

    def fallback(self, x: np.ndarray) -> "Checked":
        """The next thing to try, after a mismatch."""
        _shelf(self.key).clear()
        if self.stage is Stage.CACHED:
            return checked(self.subject, self.key, x, self.region)
        if self.stage is Stage.LIVE:
            raise ModelError(
                "The model gives different values each time that it is called with the same "
                "arguments. Take out its random numbers, or whatever else it changes as it runs."
            )
        return self.on_host(x, Stage.HOST if self.stage is Stage.NEW else Stage.LIVE)

    def on_host(self, x: np.ndarray, stage: Stage) -> "Checked":
        curve = _host_curve(self.subject, x, self.region, stage)
        return self.but(x=x, curve=curve, stage=stage, obstacle=self.obstacle or _DIFFERS)

    @np.errstate(all="ignore")
    def _agrees_with(
        self, subject: Subject, x: np.ndarray, theta: np.ndarray, live: np.ndarray | None
    ) -> bool:
        known = self.trace
        for order, lane in enumerate(agreement.sampled_lanes(theta)):
            rows, counted = x[lane % len(x)], None if live is None else live[lane % len(live)]
            if self.curve.pointwise:
                rows, counted = agreement.sampled_rows(
                    rows, counted, subject.outputs, known.uses_jax
                )
            rows, at = np.asarray(rows, float), np.asarray(theta[lane], float)
            started = time.perf_counter()
            wanted = self._call(subject, rows, at)
            known.slow_calls += time.perf_counter() - started > _COMPILING
            if gap := agreement.value_gap(self.curve, rows, at, wanted, counted, known.slack):
                # An old trace may have missed a small change. A new one differs by precision alone.
                if self.stage is not Stage.NEW or not gap <= agreement.SINGLE_PRECISION:
                    return False
                known.slack = min(30 * gap, agreement.SINGLE_PRECISION)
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
        is_dear = known.slow_calls and known.is_pure_jax
        function = self.curve.values if is_dear else partial(self._call, subject)
        with quiet:
            confirmed = agreement.confirmed_slopes(self.curve, function, x, theta, region, entries)
        if confirmed is not None:
            left = unchecked & ~confirmed
            known.unchecked = left if left.any() else None
        return confirmed is not None

    def _call(self, subject: Subject, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        if not self.curve.numerical:
            try:
                return subject(x, theta)
            except Exception:
                pass  # It may refuse a NaN in x, or warn where warnings are errors.
        return HostCurve(subject, x, self.region).evaluate(x, theta)


def checked(subject: Subject, key: Hashable, x: np.ndarray, region: Region) -> Checked:
    """The best curve for a function, from the cache if `key` has been seen. x is one lane's."""
    shelf, stage = _shelf(key), Stage.CACHED
    known = shelf.get(None) or shelf.get(x.shape[-1])
    if known is None:
        if len(shelf) >= _SIZES_KEPT:
            shelf.clear()
        known, stage = _traced(subject, x), Stage.NEW
        shelf[None if known.curve and known.curve.pointwise else x.shape[-1]] = known
    curve = known.curve
    if curve is None:
        curve, stage = _host_curve(subject, x, region, Stage.HOST), Stage.HOST
    return Checked(subject, key, x, region, curve, stage, known.obstacle, known)


def _traced(subject: Subject, x: np.ndarray) -> Trace:
    copy = Translation(subject.function)
    try:
        curve = trace(copy.value, subject.form, subject.shapes, x, subject.outputs, subject.plain)
    except Exception as error:
        # Whatever it was, a plain call either works or shows the real fault.
        return Trace(None, _obstacle(error), None)
    is_pure_jax = copy.walk.is_complete and not copy.has_used_twins
    return Trace(
        curve, "", agreement.entries_to_check(subject.shapes), is_pure_jax, copy.has_met_jax
    )


def _host_curve(subject: Subject, x: np.ndarray, region: Region, stage: Stage) -> HostCurve:
    if stage is Stage.LIVE:
        curve = HostCurve(subject, x, region)
        curve.require_an_answer()
        return curve
    curve = HostCurve(subject.but(function=frozen(subject.function)), x, region)
    try:
        curve.require_an_answer()
    except ModelError:
        return _host_curve(subject, x, region, Stage.LIVE)  # unless the copy is at fault, it raises
    return curve


def _obstacle(error: Exception) -> str:
    """What stopped a trace, in terms of the user's own code."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [i for i, (frame, _) in enumerate(frames) if not is_library_frame(frame)]
    called = [frame for frame, _ in frames[own[-1] + 1 :]] if own else []
    packages = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in called)
    foreign = [(m, name) for m, name in packages if not re.match(r"jax(fit|lib)?\b", m)]
    if foreign:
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
