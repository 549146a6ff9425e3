"""`fit_groups`: groups of any sizes in a table, apart or with shared parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, Never, cast

from jaxfit.api.arguments import (
    BackendName,
    Bounds,
    Column,
    Columns,
    Device,
    Loss,
    ModelLike,
    NanPolicy,
    Noise,
    Precision,
    Priors,
    Search,
    Solver,
    Table,
    Ties,
    Values,
)
from jaxfit.pipeline.groups import Groups, plan_groups
from jaxfit.pipeline.many import Estimates, fit_all
from jaxfit.pipeline.plan import Plan, Request
from jaxfit.pipeline.shared.fit import fit_sections, read_shared_names
from jaxfit.pipeline.sources import Section
from jaxfit.results.by_model import GroupsByModel
from jaxfit.results.groups import GroupResult
from jaxfit.tolerances import REFITTED


def fit_groups(
    model: ModelLike | Mapping[Any, ModelLike],
    x: Columns,
    y: Columns,
    *,
    by: Columns,
    shared: str | Sequence[str] = (),
    data: Table | None = None,
    p0: Values | None = None,
    sigma: Columns | None = None,
    absolute_sigma: bool = False,
    bounds: Bounds | None = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Ties | None = None,
    priors: Priors | None = None,
    loss: Loss = "squared",
    noise: Noise = "constant",
    trials: Column | None = None,
    solver: Solver = "auto",
    search: Search = "auto",
    nan_policy: NanPolicy = "raise",
    max_steps: int | None = None,
    tol: float | None = None,
    dtype: Precision = "float64",
    seed: int = 0,
    x_sigma: Columns | None = None,
    f_scale: float | None = None,
    device: Device | None = None,
    backend: BackendName = "auto",
    **others: Never,
) -> GroupResult:
    """Fit each group of rows. The other arguments are those of `fit`.

    Args:
        model: One for all the groups, or a mapping with one for each key.
        by: A column of `data`, a list of them, or a label for each row. Rows with a missing key
            form a group of their own.
        shared: The parameters that take one value for all the groups.

    Example:
        >>> runs = fit_groups("a*x", [1, 2, 1, 2], [2, 4.1, 3, 6.1], by=["p", "p", "q", "q"])
        >>> round(runs["q"].params["a"])
        3
    """
    result = grouped(Request.of(model, locals()), by, shared)
    result._warn()
    return result


def grouped(request: Request, by: Columns, shared: str | Sequence[str]) -> GroupResult:
    """With no warning."""
    names, (groups, sections) = read_shared_names(shared), plan_groups(request, by)
    fitted, joint = fit_sections(sections, names) if names else (map(_apart, sections), None)
    members = [
        GroupResult(plan, cast(Groups, section.source), estimates, joint, section.numbers)
        for section, (plan, estimates) in zip(sections, fitted, strict=True)
    ]
    return GroupsByModel(groups, members) if isinstance(request.model, Mapping) else members[0]


def _apart(section: Section) -> tuple[Plan, Estimates]:
    plan, options = section.plan, section.plan.options
    if options.tol is None and isinstance(options.solver, str):
        # Beside reading a table, the steps that give a lone fit's digits cost little.
        plan = plan.but(options=options.but(tol=REFITTED))
    plan, estimates = fit_all(plan, section.source)
    return plan.but(options=options), estimates
