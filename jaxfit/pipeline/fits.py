"""What the pipeline gives: named arrays with an entry for each lane, the verdict among them."""

from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Self

import numpy as np

from jaxfit.problem.likelihoods import Noise
from jaxfit.records import is_any, unbox
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.diagnostics import Values


class Flag(IntFlag):
    """A lane's status is the name of the first failure in this order, or else "converged"."""

    SKIPPED = auto()
    INVALID_DATA = auto()
    TOO_FEW_POINTS = auto()
    NOT_FINITE = auto()
    DIVERGED = auto()
    NO_FINITE_OPTIMUM = auto()
    SETTLED = auto()  # an optimizer came to rest away from the optimum, as under weight decay
    NOT_CONVERGED = auto()
    DEGENERATE = auto()  # the fit has lost a parameter that the model has elsewhere
    UNIDENTIFIABLE = auto()
    NO_DOF = auto()
    LEFT_OPTIMUM = auto()  # p0 led to a sound fit, and the search found a better one
    AMBIGUOUS = auto()
    NO_SIGNAL = auto()
    CORRELATED_RESIDUALS = auto()
    UNEVEN_NOISE = auto()
    OVERDISPERSED = auto()
    AT_BOUND = auto()
    RESTARTED = auto()
    NUMERICAL_DERIVATIVES = auto()


UNFITTED = int(Flag.DIVERGED) - 1
FAILURES = int(Flag.UNIDENTIFIABLE) - 1
UNSURE = FAILURES | int(Flag.UNIDENTIFIABLE)
DOUBTS = int(Flag.CORRELATED_RESIDUALS | Flag.UNEVEN_NOISE | Flag.OVERDISPERSED)
_UNKNOWABLE = UNSURE | int(Flag.NO_DOF)  # where some errors may be infinite
WARNED = (UNSURE | int(Flag.NO_DOF | Flag.LEFT_OPTIMUM)) & ~int(Flag.SKIPPED)


def where(condition: Values, flag: Flag) -> np.ndarray:
    """The flag, in the lanes where the condition holds. It is unboxed if that is."""
    return condition * int(flag)


def flag_names(flags: int) -> list[str]:
    return [str(flag.name).lower() for flag in Flag(flags)]


def status_of(flags: int) -> str:
    return flag_names(flags)[0] if flags & FAILURES else "converged"


@dataclass(frozen=True, kw_only=True)
class Fits(Outcome[np.ndarray]):
    flags: np.ndarray
    rival: np.ndarray | None = None  # the optimum that is as good, or that was left; else NaN
    noise: np.ndarray | None = None  # what `pipeline.noise` has estimated, as named fields

    @classmethod
    def of(cls, outcome: Outcome[np.ndarray], flags: np.ndarray) -> Self:
        fits = object.__new__(cls)
        object.__setattr__(fits, "__dict__", _BLANKS | vars(outcome) | {"flags": flags})
        return fits

    def put(self, lanes: np.ndarray, part: Self) -> Self:
        if (self.rival is None) == (part.rival is None):
            return super().put(lanes, part)
        whole, part = (fits.but(rival=fits.rivals()) for fits in (self, part))
        return whole.put(lanes, part)

    @property
    def noise_by_name(self) -> Noise:
        return unpack_noise(self.noise)

    def rivals(self) -> np.ndarray:
        return np.full(self.theta.shape, np.nan) if self.rival is None else self.rival

    def has(self, flags: int) -> np.ndarray:
        """Which lanes have any of these flags."""
        return self.flags & int(flags) != 0

    @np.errstate(all="ignore")
    def stderr(self, known_variance: bool) -> np.ndarray:
        """Of theta. They are infinite where there is nothing to estimate a variance from."""
        if known_variance:
            return np.sqrt(self.variance)
        flags, dispersion = unbox(self.flags, self.dispersion[:, None])
        errors = self.variance * dispersion
        np.sqrt(errors, out=errors)
        if not is_any(flags & _UNKNOWABLE):
            return errors
        unknowable = self.has(Flag.NO_DOF)[:, None] & (self.variance > 0)
        return np.where(unknowable | (self.variance == np.inf), np.inf, errors)


_BLANKS = dict.fromkeys(("rival", "noise"))


def pack_noise(noise: Noise) -> np.ndarray | None:
    """As one array with a field for each name, whose lanes can be taken and put like any other."""
    if not noise:
        return None
    return np.asarray(np.rec.fromarrays(list(noise.values()), [(name, float) for name in noise]))


def unpack_noise(packed: np.ndarray | None) -> dict[str, np.ndarray]:
    return {} if packed is None else {name: packed[name] for name in packed.dtype.names or ()}
