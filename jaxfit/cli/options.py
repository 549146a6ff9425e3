"""The options of the fitting commands, declared once."""
# ruff: noqa: RUF009 (Typer takes an option's description from its default)

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import typer

Text = str | None
Texts = list[str] | None
NAMED = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)(.+)")  # as in -x v=speed


def option(
    panel: str, text: str, *flags: str, of: str | None = None, default: object = None
) -> Any:
    """The default of an argument, which Typer replaces. `of` is what --help calls its value."""
    return typer.Option(
        default, *flags, help=text, metavar=of, rich_help_panel=panel, show_default=False
    )


_data, _fit, _estimates, _output, _reading = (
    partial(option, panel) for panel in ("Data", "Fit", "Estimates", "Output", "Reading")
)
JSON = _output("Print one JSON document and nothing else.", "--json", default=False)
OUT = _output("Write the table: .csv, .tsv or .xlsx.", of="PATH")
LEVEL = _estimates("Of the limits: 0.95 by default.")


@dataclass(kw_only=True)
class ReadingOptions:
    """How to read a table, as text."""

    decimal: Text = _reading("The decimal mark, . or , where the file is ambiguous.")
    dayfirst: bool | None = _reading(
        "The order of dates such as 03/04/2024.", "--dayfirst/--monthfirst"
    )
    na: Texts = _reading("A value that means missing. Repeat for more.")
    encoding: Text = _reading("The text encoding, if it is unusual.")
    sep: Text = _reading("The separator: a character, tab or space.")
    sheet: Text = _reading("The worksheet, by name or position.")
    table: Text = _reading("One of several tables, from 1, or all to stack them.", of="N")
    header_line: int | None = _reading("The header's line, from 1, or 0 for none.")
    skip_footer: int | None = _reading("How many rows to leave out at the end.")

    def pick(self, names: str) -> dict[str, Any]:
        """The options that a Python call takes as they are, as its keyword arguments."""
        return {name: getattr(self, name) for name in names.split()}


@dataclass
class Invocation(ReadingOptions):
    """A fitting command's file and options, as text."""

    context: typer.Context  # Its `obj` is the command line as typed.
    file: str = typer.Argument(
        help="A text, Excel or Parquet table, or - for standard input.", metavar="FILE"
    )
    x: Texts = _data(
        "A predictor, by name or position; NAME=COL renames it. Repeat for more.", "-x", of="COL"
    )
    y: Text = _data("The column to fit.", "-y", of="COL")
    sigma: Text = _data(
        "The standard deviations of y: a column, or a number with a decimal point.", of="COL"
    )
    x_sigma: Text = _data("The same for x.", of="COL")
    trials: Text = _data("For the binomial loss, the tries: a column or a number.", of="COL")
    censored: Text = _data("A y at or past these limits is censored, as <0.5 is.", of="LO:HI")
    labels: Texts = _data("A covariate whose numbers are labels, such as a plate's.", of="COL")
    rows: Text = _data("The data rows to use, from 0, without the last: 0:19.", of="A:B")

    p0: Texts = _fit("A start: a=1. Repeat, or use commas.", "--p0", "--start", of="NAME=V")
    bounds: Texts = _fit("b=0:5, or b=0: for one side.", "--bounds", "--bound", of="NAME=LO:HI")
    fixed: Texts = _fit("Hold a parameter: c=0.", "--fixed", "--fix", of="NAME=V")
    tied: Texts = _fit("Tie a parameter to others: 'mu_2=mu_1+1.2'.", of="NAME=FORMULA")
    prior: Texts = _fit("A normal prior: k=0.5,0.1. Repeat for more.", of="NAME=MEAN,SD")
    log: Texts = _fit("Estimate a positive parameter as its logarithm.", "--log", of="NAME")
    covariate: Texts = _fit("Let a parameter depend on columns: ec50=drug,weight.", of="NAME=COL")
    absolute_sigma: bool = _fit(
        "Don't scale the errors by the residuals.", "--absolute-sigma", default=False
    )
    loss: str = _fit(
        "squared (default), huber, soft_l1, cauchy, arctan, poisson, binomial or"
        " negative_binomial.",
        default="squared",
    )
    noise: Texts = _fit(
        "constant (default), lognormal, relative, combined or power. compare takes several."
    )
    correlation: Text = _fit("ar1, if the noise of neighbours in x is correlated.")
    max_steps: int | None = _fit("The most steps for a solver.")
    seed: int = _fit("For the start search and the bootstrap.", default=0)
    backend: str = _fit("auto (default), or jax to run on JAX alone.", default="auto")

    interval: Text = _estimates("auto (default), wald, profile or bootstrap.", of="METHOD")
    level: float | None = LEVEL
    derive: Texts = _estimates("A formula of parameters: 'half=log(2)/k'.", of="[NAME=]FORMULA")

    json: bool = JSON
    plot: Text = _output("Write a figure: .png, .svg or .pdf.", of="PATH")
    against: Text = _output("Of several predictors, the one to draw against.", of="COL")
    logx: bool = _output("Draw x on a log axis.", "--logx", default=False)
    logy: bool = _output("Draw y on a log axis.", "--logy", default=False)
    report: Text = _output("Write a self-contained HTML page.", of="PATH")
    save: Text = _output("Save the (best) fit as JSON, for predict.", of="PATH")
    out: Text = OUT

    @property
    def asks_for_limits(self) -> bool:
        return bool(self.interval or self.derive or self.level is not None)

    @property
    def confidence(self) -> float:
        return 0.95 if self.level is None else self.level


@dataclass
class Query(ReadingOptions):
    """What `predict` is to find from a saved fit."""

    result: str = typer.Argument(help="A fit saved with --save.", metavar="RESULT.json")
    values: Texts = typer.Argument(
        None,
        help="Values of x, or of y to invert. Join any other predictors or covariates with commas.",
        metavar="[VALUE]...",
    )
    invert: bool = _data("Find the x of each y: an unknown's dose.", "--invert", default=False)
    data: Text = _data("Take the values from this table, and keep its columns.", of="FILE")
    column: Text = _data("Its column of x, or of y to invert.", "--column", "-x", "-y", of="COL")
    within: Text = _data("The range of x to invert in, if there are several roots.", of="LO:HI")
    level: float | None = LEVEL
    interval: str = _estimates("auto (default) or wald.", of="METHOD", default="auto")
    band: Text = _estimates("confidence, or prediction, which is the default with --invert.")
    sigma: float | None = _estimates("Of new points, after a weighted fit.")
    trials: int | None = _estimates("Of new points, after a binomial fit.")
    json: bool = JSON
    out: Text = OUT


def add_common_options(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command an option for each field of its first argument."""
    first, *own = inspect.signature(command).parameters.values()
    common = inspect.signature(first.annotation).parameters

    @wraps(command)
    def collect(**arguments: object) -> int:
        asked = first.annotation(**{name: arguments.pop(name) for name in common})
        return command(asked, **arguments)

    every = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *common.values())]
    vars(collect)["__signature__"] = inspect.Signature(every)
    collect.__annotations__ = {p.name: p.annotation for p in every}
    return collect
