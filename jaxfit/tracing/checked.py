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
from jaxfit.tracing.capture import Copy, frozen, is_library_frame
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Region
from jaxfit.tracing.host import HostCurve
from jaxfit.tracing.trace import trace
from jaxfit.tracing.translate import Translation

_FUNCTIONS_KEPT = 256
_SIZES_KEPT = 256  # for a function whose rows mix, which is traced for each number of them
_COMPILING = 0.2  # seconds of CPU: a JAX function that takes longer compiles at every call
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
    is_seen_whole: bool  # any change to the function would change its key
    slack: float = 1e-14  # the gap from the function that isn't a change in it
    is_trusted: bool = False  # calling the function is too slow, and would show nothing new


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
        if self.subject.plain or self.trace.is_trusted:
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

    def _agrees_with(
        self, subject: Subject, x: np.ndarray, theta: np.ndarray, live: np.ndarray | None
    ) -> bool:
        known, is_first = self.trace, True
        for lane in agreement.sampled_lanes(theta):
            rows, counted = x[lane % len(x)], None if live is None else live[lane % len(live)]
            if self.curve.pointwise:
                rows, counted = agreement.sampled_rows(rows, subject.outputs), None
            rows, at = np.asarray(rows, float), np.asarray(theta[lane], float)
            wanted = self._call(subject, rows, at)
            if counted is not None and counted.any():
                wanted = np.where(counted, wanted, np.nan)
            gap = agreement.value_gap(self.curve, rows, at, wanted, known.slack)
            if gap:
                # An old trace may have missed a small change. A new one differs by precision alone.
                if self.stage is not Stage.NEW or not gap <= agreement.SINGLE_PRECISION:
                    return False
                known.slack = min(30 * gap, agreement.SINGLE_PRECISION)
            unsure = is_first and known.unchecked is not None and not self.curve.numerical
            if unsure and not self._slopes_agree(subject, rows, at):
                return False
            if known.is_trusted:
                break
            is_first = False
        return True

    def _slopes_agree(self, subject: Subject, x: np.ndarray, theta: np.ndarray) -> bool:
        known, region = self.trace, self.region
        if (unchecked := known.unchecked) is None:
            return True
        entries = unchecked & (region.lower < theta) & (theta < region.upper)
        if not entries.any():
            return True
        function: agreement.Function = partial(self._call, subject)
        started = time.thread_time()
        with quiet:
            function(x, theta)
            is_slow = time.thread_time() - started > _COMPILING
            confirmed = agreement.confirmed_slopes(
                self.curve, self.curve.values if is_slow else function, x, theta, region, entries
            )
        if confirmed is None:
            return False
        left = unchecked & ~confirmed
        known.unchecked = left if left.any() else None
        known.is_trusted = is_slow and known.is_seen_whole
        return True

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
        with quiet:
            curve = trace(
                copy.value, subject.form, subject.shapes, x, subject.outputs, subject.plain
            )
    except Exception as error:
        # Whatever it was, a plain call either works or shows the real fault.
        return Trace(None, _obstacle(error), None, False)
    return Trace(curve, "", agreement.entries_to_check(subject.shapes), copy.is_complete)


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
