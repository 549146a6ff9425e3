"""The arguments of a result's methods, checked."""

import numpy as np

from jaxfit.data.columns import as_numbers
from jaxfit.data.labels import number_groups
from jaxfit.data.predictors import Layout, Shape, common_shape
from jaxfit.errors import InputError, unknown
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.single import RowSelection
from jaxfit.pipeline.tasks import Fit


def new_weights(plan: Plan, sigma: object, trials: object, shape: Shape) -> np.ndarray | None:
    """Of the rows of new points of this shape, as the likelihood encodes them."""
    likelihood, outputs = plan.options.likelihood, plan.layout.outputs
    likelihood.require_compatible(
        ["sigma"] * (sigma is not None) + ["trials"] * (trials is not None)
    )
    name, given = ("sigma", sigma) if trials is None else ("trials", trials)
    if given is None:
        return None
    values = as_numbers(given, name, outputs.is_complex, plan.layout.y_unit, spread=1)
    whole = shape + outputs.shape
    if common_shape(values.shape, whole) == whole:
        rows = outputs.flattened(np.broadcast_to(values, whole).reshape(-1, *outputs.shape))
        if (rows > 0).all():
            return 1 / rows if trials is None else np.sqrt(rows)
    raise InputError(
        f"{name} must be positive, and one number or of the new points' shape, {whole}."
    )


def output_to_invert(layout: Layout, output: int | str | None) -> int:
    """Its place among the runs of rows."""
    count = layout.outputs.count
    if len(layout.form.names) != 1 or layout.outputs.is_complex:
        raise InputError("invert needs a model with one predictor and real values.")
    if output is None and count > 1:
        raise InputError(f"The model has {count} outputs. Choose the one to invert with output=.")
    if output in layout.output_labels:
        return layout.output_labels.index(output)
    if output is not None and output not in range(count):
        raise unknown("output", output, layout.output_labels or range(count))
    return int(output or 0)


def cluster_numbers(fit: Fit, rows: RowSelection, labels: object) -> np.ndarray:
    """The number of each row's cluster, from a label for each point that was given."""
    if isinstance(labels, str):
        raise InputError(f"cluster takes the labels themselves, as in cluster=df[{labels!r}].")
    data, runs = fit.problem.data, fit.plan.layout.outputs.count
    live = data.live()[0, : data.count[0]]
    kept = live if rows.kept is None else rows.kept
    keys, numbers = number_groups(labels, None, rows.labels, len(kept) // runs, "cluster")
    used = np.tile(numbers, runs)[kept]
    if keys.to_frame().isna().any(axis=1).to_numpy()[used].any():
        raise InputError("Some cluster labels are missing. Give every row one.")
    numbers = np.zeros(len(live), int)
    numbers[live] = used
    return numbers
