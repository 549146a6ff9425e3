"""`fit_groups`: groups of any sizes in a table, apart or with shared parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack, cast

from jaxfit.api.arguments import Columns, FitArguments, ModelLike, spell_out
from jaxfit.pipeline.groups import Groups, plan_groups
from jaxfit.pipeline.many import Estimates, fit_all
from jaxfit.pipeline.plan import Plan, Request
from jaxfit.pipeline.shared.fit import fit_sections, read_shared_names
from jaxfit.pipeline.sources import Section
from jaxfit.results.by_model import GroupsByModel
from jaxfit.results.groups import GroupResult
from jaxfit.tolerances import REFITTED


@spell_out()
def fit_groups(
    model: ModelLike | Mapping[Any, ModelLike],
    x: Columns,
    y: Columns,
    *,
    by: Columns,
    shared: str | Sequence[str] = (),
    **arguments: Unpack[FitArguments],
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
    result = fit_request(Request.of(model, x, y, arguments), by, shared)
    result._warn()
    return result


def fit_request(request: Request, by: Columns, shared: str | Sequence[str]) -> GroupResult:
    """With no warning."""
    names, (groups, sections) = read_shared_names(shared), plan_groups(request, by)
    fitted, joint = fit_sections(sections, names) if names else (map(_fit_apart, sections), None)
    members = [
        GroupResult(plan, cast(Groups, section.source), estimates, joint, section.numbers)
        for section, (plan, estimates) in zip(sections, fitted, strict=True)
    ]
    return GroupsByModel(groups, members) if isinstance(request.model, Mapping) else members[0]


def _fit_apart(section: Section) -> tuple[Plan, Estimates]:
    plan, options = section.plan, section.plan.options
    if options.tol is None and isinstance(options.solver, str):
        # Beside reading a table, the steps that give a lone fit's digits cost little.
        plan = plan.but(options=options.but(tol=REFITTED))
    plan, estimates = fit_all(plan, section.source)
    return plan.but(options=options), estimates
