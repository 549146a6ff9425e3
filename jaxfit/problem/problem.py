"""What every call builds: residuals in one vector of parameters, theta, for some lanes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import LEAST_SQUARES, Likelihood
from jaxfit.records import LaneIndex, Record, record, take
from jaxfit.runtime.compile import float64
from jaxfit.tolerances import LONG, WIDE
from jaxfit.tracing.curve import Curve

if TYPE_CHECKING:
    from jaxfit.backends.backend import Run
    from jaxfit.models.traced import TracedModel
    from jaxfit.search.search import Starts
    from jaxfit.solvers.assess import Outcome


SomeProblem = TypeVar("SomeProblem", bound="Problem")


class Problem(Protocol):
    """What the pipeline fits: `Independent` curves, or a `Nested` problem that joins them.

    Every array has a first axis for the lanes, of length 1 where they all share it. The starts that
    it is solved from say how many lanes there are. So one curve with many starts is the same kind
    of thing as a batch. `backends.choice.solve` evaluates and minimises any problem.
    """

    lower: np.ndarray  # (lanes, p); equal bounds fix a parameter
    upper: np.ndarray

    @abstractmethod
    def but(self, **changes: object) -> Self: ...

    @property
    @abstractmethod
    def members(self) -> "Sequence[Independent]":
        """The curves that it is made of."""

    @abstractmethod
    def with_members(self, members: "Sequence[Independent]") -> Self:
        """The same problem on other versions of those curves."""

    @abstractmethod
    def place(self, theta: np.ndarray) -> Sequence[np.ndarray]:
        """Each member's own theta at this one."""

    @abstractmethod
    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """(lanes, rows): y less the curve, in standard deviations."""

    @property
    @abstractmethod
    def curved(self) -> np.ndarray:
        """The parameters, (p,), that are free in any lane and that no closed form gives."""

    @property
    @abstractmethod
    def n_priors(self) -> int:
        """The rows that priors add to each lane."""

    def take(self, lanes: LaneIndex) -> Self:
        """These lanes, which may repeat."""
        return self.but(lower=take(self.lower, lanes), upper=take(self.upper, lanes))

    def holding(self, pinned: np.ndarray, theta: np.ndarray) -> Self:
        """With the `pinned` parameters fixed at `theta`, which must be within the bounds."""
        lower, upper = (np.where(pinned, theta, side) for side in (self.lower, self.upper))
        return self.but(lower=lower, upper=upper)

    def map_members(self, change: "Callable[[Independent], Independent]") -> Self:
        return self.with_members([change(member) for member in self.members])

    def on_host(self) -> Self:
        """With its data as float64 NumPy arrays."""
        return self

    def in_order(self) -> Self:
        """Sorted by x where that changes nothing else, so that adjacent rows are neighbours."""
        return self

    @property
    def likelihood(self) -> Likelihood:
        return self.members[0].likelihood

    @property
    def is_numerical(self) -> bool:
        """Whether any derivatives are differences."""
        return any(member.curve.numerical for member in self.members)

    @property
    def is_fragile(self) -> bool:
        """Whether a model may hang or raise at wild parameters."""
        return any(member.curve.fragile for member in self.members)

    @property
    def is_long(self) -> bool:
        """Whether to read its rows in slabs."""
        return False

    @property
    def free(self) -> np.ndarray:
        return self.lower < self.upper

    @property
    def is_bounded(self) -> bool:
        return self.lower is not unbounded(self.lower.shape[-1])[0]

    @property
    def n_free(self) -> np.ndarray | int:
        return self.free.sum(-1) if self.is_bounded else self.lower.shape[-1]

    @property
    def n_fitted(self) -> int:
        """All the parameters that a lane fits, at most."""
        return int(np.max(self.n_free))

    def at_bounds(self, theta: np.ndarray) -> np.ndarray:
        return self.free & ((theta <= self.lower) | (theta >= self.upper))


@record
class Block(Record):
    """Residuals that have one model and one likelihood."""

    curve: Curve
    data: Data[np.ndarray]
    likelihood: Likelihood = LEAST_SQUARES

    @property
    def is_correlated(self) -> bool:
        return self.likelihood.couples_rows(self.data)

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The curve, as (lanes, rows)."""
        return self.curve.values(np.asarray(self.data.x, float), theta)

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """y less the curve, in standard deviations, and zero in rows that don't count."""
        return standardise(self.likelihood, self.data, self.values(theta))

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """The curve's derivatives in the same units, as (lanes, p, rows)."""
        data, likelihood = self.data, self.likelihood
        with np.errstate(all="ignore"):
            gain = likelihood.linearise(data, self.values(theta))[1]
            columns = self.curve.gradients(data.x, theta)[0] * gain[..., None, :]
        return likelihood.whiten(data, np.where(data.live()[:, None], columns, 0))


@np.errstate(all="ignore")
def standardise(likelihood: Likelihood, data: Data[np.ndarray], fitted: np.ndarray) -> np.ndarray:
    """The whitened residuals of these fitted values."""
    excess = likelihood.linearise(data, fitted)[0]
    return likelihood.whiten(data, np.where(data.live(), -excess, 0))


class Provenance(NamedTuple):
    """What a problem was made from, so that the search can read its model as it was written."""

    traced: "TracedModel"
    prior_keys: tuple[str, ...]


@record
class Independent(Record, Problem):
    """Each lane is one curve, with parameters of its own. The backends solve it."""

    measured: Block
    lower: np.ndarray
    upper: np.ndarray
    priors: Block | None = None  # it adds to the cost, but not to the rss or the count of rows
    dtype: str = "float64"  # a backend may use float32 if this allows it
    devices: tuple[jax.Device, ...] | None = None
    backend: str = "auto"  # "jax" rules out the native kernel
    tile: int = 0  # lanes in the one kernel that a batch has on its accelerator
    priors_are_weighed: bool = False  # against the data, whose variance has been estimated
    origin: Provenance | None = None  # where it has log scales or covariates

    @property
    def members(self) -> tuple[Self]:
        return (self,)

    def with_members(self, members: "Sequence[Independent]") -> Self:
        return self.but(**vars(members[0]))

    def place(self, theta: np.ndarray) -> tuple[np.ndarray]:
        return (theta,)

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        return self.measured.residuals(theta)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.measured,) if self.priors is None else (self.measured, self.priors)

    @property
    def curve(self) -> Curve:
        return self.measured.curve

    @property
    def data(self) -> Data[np.ndarray]:
        return self.measured.data

    @property
    def likelihood(self) -> Likelihood:
        return self.measured.likelihood

    @property
    def is_numerical(self) -> bool:
        return self.measured.curve.numerical

    @property
    def n_priors(self) -> int:
        return 0 if self.priors is None else self.priors.data.y.shape[-1]

    @property
    def curved(self) -> np.ndarray:
        curved = np.logical_not(self.curve.linear)
        if self.priors is not None:
            curved |= np.logical_not(self.priors.curve.linear)
        return curved & self.free.any(0) if self.is_bounded else curved

    @property
    def is_rowwise(self) -> bool:
        """Whether each residual depends on its own row alone."""
        return self.curve.pointwise and not self.measured.is_correlated

    @property
    def is_long(self) -> bool:
        return self.data.y.shape[-1] > LONG and self.is_rowwise and self.lower.shape[-1] <= WIDE

    def with_data(self, **changes: np.ndarray | None) -> Self:
        return self.but(measured=self.measured.but(data=self.data.but(**changes)))

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        return self.but(measured=self.measured.but(likelihood=likelihood))

    def take(self, lanes: LaneIndex) -> Self:
        return self.but(
            measured=self.measured.but(data=self.data.take(lanes)),
            priors=self.priors and self.priors.but(data=self.priors.data.take(lanes)),
            lower=take(self.lower, lanes),
            upper=take(self.upper, lanes),
        )

    def on_host(self) -> Self:
        return self.with_data(**vars(self.data.map_rows(lambda array: np.asarray(array, float))))

    def in_order(self) -> Self:
        data = self.data
        is_movable = self.curve.pointwise and data.whiten is None and not self.is_long
        if not is_movable or (order := data.find_order()) is None:
            return self

        def reorder(array: np.ndarray) -> np.ndarray:
            if len(order) == 1 and not isinstance(array, np.ndarray):  # It stays on its device.
                with float64():
                    return array[..., order[0]]
            by_row = order if array.ndim == 2 else order[:, None]
            return np.take_along_axis(np.asarray(array), by_row, -1)

        return self.with_data(**vars(data.map_rows(reorder)))


class Nested(Record, Problem):
    """Curves with parameters in common, which are its theta. Each evaluation fits their own.

    It has one set of data, so its lanes differ only in their starts and bounds. It brings its own
    way to take each of the pipeline's steps that depends on how the curves are joined.
    """

    @abstractmethod
    def minimise(self, starts: np.ndarray, run: "Run") -> "Outcome[np.ndarray]":
        """As a backend's `solve`. The outcome has its factor."""

    @abstractmethod
    def search(self, known: np.ndarray, seed: int, incumbent: np.ndarray | None) -> "Starts":
        """As `search.search`."""

    @abstractmethod
    def may_hide_optima(self, outcome: "Outcome[np.ndarray]") -> bool:
        """Whether a better optimum may exist, though the residuals raise no doubt."""

    @abstractmethod
    def typical(self) -> np.ndarray:
        """Some values of theta, (count, p), that suit the data's units."""

    @abstractmethod
    def residual_dof(self, outcome: "Outcome[np.ndarray]") -> np.ndarray:
        """The rows, less as many parameters as they determine."""

    def breakpoint_moves(
        self, outcome: "Outcome[np.ndarray]"
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As `search.breakpoints.breakpoint_moves`."""
        yield from ()


@lru_cache
def unbounded(p: int) -> tuple[np.ndarray, np.ndarray]:
    """No bounds. A problem that has these very arrays can skip its work on bounds."""
    lower, upper = np.full((1, p), -np.inf), np.full((1, p), np.inf)
    lower.flags.writeable = upper.flags.writeable = False
    return lower, upper
