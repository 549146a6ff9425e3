"""`fit_groups`: groups of any sizes in a table, apart or with shared parameters."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.analysis.comparison import FTest, f_test
from jaxfit.analysis.statistics import variance_is_known
from jaxfit.data.grouping import Groups, groups_from
from jaxfit.errors import InputError, unknown
from jaxfit.fitting.joint import Joint, fit_jointly
from jaxfit.fitting.many import unusable
from jaxfit.fitting.options import options_from
from jaxfit.fitting.verdict import FAILURES, Flag, free_parameters
from jaxfit.results.fit import FitResult, read_only
from jaxfit.results.many import FLAGS, N_EXTRAS, RSS, SCALE, STEPS, TOTAL, ManyResults, fit_slab
from jaxfit.runtime.threads import cores, in_threads
from jaxfit.solvers.descent import Descent

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def fit_groups(
    model: Any,
    x: Any,
    y: Any,
    *,
    by: Any,
    data: Any = None,
    shared: Any = (),
    p0: Any = None,
    sigma: Any = None,
    x_sigma: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    **options: Any,
) -> "GroupResult":
    """Fit each group of rows. It takes the keyword arguments of `fit`.

    `by` is a column of `data`, a list of them, or a label for each row. Rows with a missing key
    form a group of their own. The parameters named in `shared` take one value for all groups.
    """
    groups = groups_from(
        model, x, y, by, options_from(options), data, sigma, x_sigma, p0, bounds, fixed
    )
    is_shared = _shared_entries(groups, shared)

    def fit_part(part: Any) -> np.ndarray:
        numbers, problem = part
        return fit_slab(
            problem,
            groups.start[numbers],
            unusable(problem, np.zeros(len(numbers), bool), 2),
            groups.setup.options,
        )

    table = np.empty((2 * len(is_shared) + N_EXTRAS, len(groups.keys)))
    workers = 1 if groups.setup.bound.curve.numerical else cores()
    for (numbers, _), columns in zip(
        groups.parts, in_threads(fit_part, groups.parts, workers), strict=True
    ):
        table[:, numbers] = columns
    result = GroupResult(groups, table)
    if is_shared.any():
        result = _with_sharing(result, is_shared)
    result._warn()
    return result


def _shared_entries(groups: Groups, shared: Any) -> np.ndarray:
    parameters = groups.setup.bound.parameters
    is_shared = np.zeros(parameters.size, bool)
    for name in [shared] if isinstance(shared, str) else shared or ():
        if name not in parameters.names:
            raise unknown("shared parameter", name, parameters.names)
        is_shared[parameters.slices[name]] = True
    if is_shared.any() and isinstance(groups.setup.options.solver, Descent):
        raise InputError(
            "A fit with shared parameters uses Levenberg-Marquardt. Leave out solver=."
        )
    return is_shared


def _with_sharing(apart: "GroupResult", shared: np.ndarray) -> "GroupResult":
    groups, p = apart._groups, len(shared)
    fitted = np.isfinite(apart._table[:p]).all(0)
    good = fitted & apart.success if apart.success.any() else fitted
    typical = np.median(apart._table[:p, good], axis=1) if good.any() else groups.pooled_start()
    theta = np.where(good[:, None], apart._table[:p].T, typical)
    theta[:, shared] = np.where(np.isnan(groups.start[0]), typical, groups.start[0])[shared]
    scale = None if np.isnan(apart._table[SCALE]).all() else np.nanmedian(apart._table[SCALE])

    parts = []
    for numbers, problem in groups.parts:
        enough = problem.data.count >= np.maximum((free_parameters(problem) & ~shared).sum(-1), 1)
        if enough.any():
            parts.append(
                (numbers[enough], problem.take(np.flatnonzero(enough)).with_data(scale=scale))
            )
    if not parts:
        return apart
    order = np.concatenate([numbers for numbers, _ in parts])
    joint = fit_jointly(parts, theta[order], shared, groups.setup.options)

    table = np.full_like(apart._table, np.nan)
    table[FLAGS], table[STEPS], table[SCALE] = (
        int(Flag.TOO_FEW_POINTS),
        0,
        np.nan if scale is None else scale,
    )
    table[:p, order] = joint.own.theta.T
    table[p : 2 * p, order] = np.where(joint.lost, np.inf, np.linalg.norm(joint.roots, axis=2)).T
    table[RSS, order], table[TOTAL, order] = joint.own.rss, joint.own.total
    table[STEPS, order], table[FLAGS, order] = joint.own.steps, joint.flags
    return GroupResult(groups, table, (joint, order, shared, apart))


class GroupResult(ManyResults):
    """Arrays with an entry for each of `keys`. `result[key]` is one group's `FitResult`."""

    _noun = "groups"
    _groups: Groups
    _sharing: "tuple[Joint, np.ndarray, np.ndarray, GroupResult] | None"

    def __init__(self, groups: Groups, table: np.ndarray, sharing: Any = None) -> None:
        vars(self).update(
            _setup=groups.setup, _groups=groups, _table=read_only(table), _sharing=sharing
        )

    @property
    def keys(self) -> "pd.Index":
        return self._groups.keys

    @property
    def n_omitted(self) -> int:
        return self._groups.n_omitted

    @property
    def total_rss(self) -> float:
        return float(np.nansum(self.rss))

    @property
    def shared(self) -> "pd.DataFrame":
        """The shared parameters, as a table like `FitResult.table()`."""
        _, order, shared, _ = self._require_sharing()
        return self._numbered(order[0]).table()[shared]

    def sharing_test(self) -> FTest:
        """Compare with separate fits. A small `p_value` means that the groups really differ."""
        joint, order, shared, apart = self._require_sharing()
        options, sizes = self._setup.options, self._groups.sizes[order]
        if options.loss not in ("squared", "poisson") or (joint.flags & FAILURES).any():
            raise InputError(
                "The test needs a successful joint fit, with the squared or Poisson loss."
            )
        cost, dof = self._groups.cost_and_dof(apart._table[: len(shared)].T, order)
        dof = max(min(dof, sizes.sum()), 0)
        if joint.dof <= dof:
            raise InputError(
                "Sharing frees no degree of freedom here, so there is nothing to test."
            )
        return f_test(joint.cost, joint.dof, cost, dof, variance_is_known(options))

    def _require_sharing(self) -> "tuple[Joint, np.ndarray, np.ndarray, GroupResult]":
        if self._sharing is None:
            raise InputError("These groups share no parameter. Fit them with shared=[...].")
        return self._sharing

    def __iter__(self) -> Iterator:
        return iter(self.keys)

    def __getitem__(self, key: Any) -> FitResult:
        key = key[0] if isinstance(key, tuple) and len(key) == 1 else key
        number = self.keys.get_loc(key) if key in self.keys else None
        if not isinstance(number, int | np.integer):
            raise unknown("group", key, self.keys)
        return self._numbered(int(number))

    def _numbered(self, number: int) -> FitResult:
        spread = None
        if self._sharing and number in self._sharing[1]:
            spread = self._sharing[0].spread(int((self._sharing[1] == number).argmax()))
        return self._one(self._groups.problem(number), self._table[:, number], spread)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each group: its keys, parameters, errors and verdict."""
        frame = self.keys.to_frame(index=False)
        columns = self._columns(list(frame.columns))
        columns["n_points" if "n_points" not in frame else "fit_n_points"] = self._groups.sizes
        return frame.assign(**columns)

    def _notes(self) -> list[str]:
        notes = [self._verdict()]
        if self.n_omitted:
            notes.append(f"{self.n_omitted} rows were omitted.")
        if self._sharing:
            notes += [
                f"Shared: {name} = {row.value:.6g} +/- {row.stderr:.3g}."
                for name, row in self.shared.iterrows()
            ]
            with suppress(InputError):  # where the test doesn't apply
                p_value = self.sharing_test().p_value
                finding = "The groups differ" if p_value < 0.05 else "No evidence against sharing"
                notes.append(f"{finding} (p = {p_value:.2g} against separate fits).")
        return notes + [
            f"{axis.label} is in {axis.unit}." for axis in self._setup.layout.x if axis.unit
        ]

    def plot(self, ax: Any = None, **options: Any) -> "Figure":
        """Small multiples or, given one `ax`, all groups together."""
        from jaxfit.plots.many import groups

        return groups(self, ax, **options)
