"""Dates and durations as numbers, and back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.errors import InputError
from jaxfit.records import Record

if TYPE_CHECKING:
    import pandas as pd

_DAY, _SECOND = np.timedelta64(1, "D"), np.timedelta64(1, "s")
_UNNAMED = "unnamed"  # a zone that can't be found again by its name


@dataclass(frozen=True)
class Axis(Record):
    """What a predictor is called and, if it isn't plain numbers, how it became them."""

    label: str
    origin: str | None = None  # dates are days since this moment, in UTC if they have a zone
    seconds: bool = False  # durations are seconds
    zone: str | None = None
    given_unit: str | None = None  # that of a quantity
    levels: tuple[str, ...] = ()  # of a covariate of labels, which are numbered from 0

    @property
    def unit(self) -> str:
        if self.origin:
            return f"days since {self.restore(0.0) if self._is_local else self.origin}"
        return "seconds" if self.seconds else self.given_unit or ""

    def restore(self, values: ArrayLike) -> ArrayLike:
        """Numbers as dates, in the data's own zone, if this is an axis of dates."""
        if self.origin is None:
            return values
        with np.errstate(invalid="ignore"):  # An open limit is NaT.
            dates = np.datetime64(self.origin) + (np.asarray(values) * 86400e6).astype("m8[us]")
        if not self._is_local or dates.ndim > 1:
            return dates
        import pandas as pd

        return pd.to_datetime(dates, utc=True).tz_convert(self.zone)

    def describe(self, value: float, digits: int = 6) -> str:
        """One value, as the user would write it."""
        if self.levels:
            return self.levels[int(value)]
        return str(self.restore(value)) if self.origin else f"{value:.{digits}g}"

    @property
    def _is_local(self) -> bool:
        return self.zone not in (None, "UTC", _UNNAMED)


def number_levels(labels: object, axis: Axis) -> np.ndarray:
    """NaN for a missing label, and -1 for one that the axis lacks."""
    import pandas as pd

    cells = pd.Series(np.ravel(np.asarray(labels, object)), dtype=object)
    numbers = np.where(cells.isna(), np.nan, pd.Index(axis.levels).get_indexer(cells.map(str)))
    return numbers.reshape(np.asarray(labels, object).shape)


def is_zoned(value: object) -> TypeGuard["pd.Series"]:
    return getattr(getattr(value, "dtype", None), "tz", None) is not None


def copy_mask(values: np.ndarray, original: object) -> np.ndarray:
    return np.ma.array(values, mask=np.ma.getmask(original)) if np.ma.isMA(original) else values


def from_times(
    times: "np.ndarray | pd.Series", axis: Axis, fitted: bool
) -> tuple[np.ndarray, Axis]:
    """Days or seconds, and their axis. If `fitted`, the axis is settled and they must suit it."""
    array, zone = _to_utc(times, axis, fitted)
    is_duration = array.dtype.kind == "m"
    if fitted and not (axis.seconds if is_duration else axis.origin):
        raise InputError(
            f"{axis.label} was not fitted as dates or durations. Give it as in the fit."
        )
    if is_duration:
        return copy_mask(array / _SECOND, times), axis.but(seconds=True)
    array = array.astype(np.promote_types(array.dtype, "M8[s]"))
    if not fitted:
        known = array[~np.isnat(array)]
        origin = str(known.min().astype("M8[us]")).removesuffix(".000000") if known.size else "1970"
        axis = axis.but(origin=origin, zone=zone)
    elif zone and not axis.zone:
        raise InputError(
            f"{axis.label} was fitted as dates with no time zone, and these have one. "
            "Remove it with .tz_localize(None)."
        )
    return copy_mask((array - np.datetime64(axis.origin)) / _DAY, times), axis


def _to_utc(
    times: "np.ndarray | pd.Series", axis: Axis, fitted: bool
) -> tuple[np.ndarray, str | None]:
    """As a NumPy array, with the name of its zone. Naive dates take the zone of a fitted axis."""
    if not is_zoned(times) and (
        times.dtype.kind == "m" or (times.dtype.kind == "M" and not axis.zone)
    ):
        return np.asarray(times), None
    import pandas as pd

    cells, shape = times if is_zoned(times) else np.asarray(times).ravel(), np.shape(times)
    if pd.api.types.infer_dtype(cells).startswith("timedelta"):
        return pd.to_timedelta(cells).to_numpy().reshape(shape), None
    try:
        dates = _as_dates(cells)
        if dates.tz is None and fitted and axis.zone:
            dates = dates.tz_localize(axis.zone)
    except Exception as error:  # Each time zone library has errors of its own.
        raise InputError(
            f"Can't read {axis.label} as dates ({error}). Give each with its time zone."
        ) from None
    return np.asarray(dates, "M8[us]").reshape(shape), _name_zone(dates.tz) if dates.tz else None


def _as_dates(cells: "np.ndarray | pd.Series") -> "pd.DatetimeIndex":
    import pandas as pd

    stamps = cells if cells.dtype.kind not in "OU" else [pd.Timestamp(c) for c in cells.tolist()]
    if isinstance(stamps, list):
        zones = {str(stamp.tz) for stamp in stamps if stamp is not pd.NaT}
        if len(zones) > 1 and "None" not in zones:  # offsets that change with the season
            return pd.to_datetime(stamps, utc=True)
    return pd.DatetimeIndex(stamps)


def _name_zone(zone: object) -> str:
    import pandas as pd

    try:
        pd.Timestamp(0, tz=str(zone))
    except Exception:
        return _UNNAMED
    return str(zone)
