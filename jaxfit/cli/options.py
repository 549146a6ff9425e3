"""The options of the fitting commands, declared once."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

if TYPE_CHECKING:
    from jaxfit.inference.intervals import Intervals, Method


def option(panel: str, text: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *flags, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


Text = str | None
Texts = list[str] | None
NAMED = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)(.+)")  # as in -x v=speed


@dataclass
class Request:
    context: typer.Context  # Its `obj` is the command line as typed.
    file: Annotated[
        str,
        typer.Argument(
            help="A text, Excel or Parquet table, or - for standard input.", metavar="FILE"
        ),
    ]
    x: Annotated[
        Texts,
        option(
            "Data",
            "A predictor, by name or position; NAME=COL renames it. Repeat for more.",
            "-x",
            metavar="COL",
        ),
    ] = None
    y: Annotated[Text, option("Data", "The column to fit.", "-y", metavar="COL")] = None
    sigma: Annotated[
        Text,
        option(
            "Data",
            "The standard deviations of y: a column, or a number with a decimal point.",
            metavar="COL",
        ),
    ] = None
    x_sigma: Annotated[Text, option("Data", "The same for x.", metavar="COL")] = None
    trials: Annotated[
        Text,
        option("Data", "For the binomial loss, the tries: a column or a number.", metavar="COL"),
    ] = None
    rows: Annotated[
        Text, option("Data", "The data rows to use, from 0, without the last: 0:19.", metavar="A:B")
    ] = None

    p0: Annotated[
        Texts,
        option(
            "Fit",
            "A start: a=1. Repeat, or separate with commas.",
            "--p0",
            "--start",
            metavar="NAME=V",
        ),
    ] = None
    bounds: Annotated[
        Texts,
        option(
            "Fit",
            "Limits: b=0:5, or b=0: for one side.",
            "--bounds",
            "--bound",
            metavar="NAME=LO:HI",
        ),
    ] = None
    fixed: Annotated[
        Texts, option("Fit", "Hold a parameter: c=0.", "--fixed", "--fix", metavar="NAME=V")
    ] = None
    tied: Annotated[
        Texts, option("Fit", "Tie a parameter to others: 'mu_2=mu_1+1.2'.", metavar="NAME=FORMULA")
    ] = None
    prior: Annotated[
        Texts, option("Fit", "A normal prior: k=0.5,0.1. Repeat for more.", metavar="NAME=MEAN,SD")
    ] = None
    absolute_sigma: Annotated[
        bool, option("Fit", "Don't scale the errors by the residuals.", "--absolute-sigma")
    ] = False
    loss: Annotated[
        str, option("Fit", "squared (default), huber, soft_l1, cauchy, arctan, poisson, binomial.")
    ] = "squared"
    noise: Annotated[
        Texts,
        option("Fit", "constant (default), lognormal, relative or power. compare takes several."),
    ] = None
    max_steps: Annotated[int | None, option("Fit", "The most steps for a solver.")] = None
    seed: Annotated[int, option("Fit", "For the start search and the bootstrap.")] = 0

    interval: Annotated[
        Text, option("Estimates", "wald (default), profile or bootstrap.", metavar="METHOD")
    ] = None
    level: Annotated[float | None, option("Estimates", "Of the limits: 0.95 by default.")] = None
    derive: Annotated[
        Texts,
        option("Estimates", "A formula of parameters: 'half=log(2)/k'.", metavar="[NAME=]FORMULA"),
    ] = None

    json: Annotated[
        bool, option("Output", "Print one JSON document and nothing else.", "--json")
    ] = False
    plot: Annotated[
        Text, option("Output", "Write a figure: .png, .svg or .pdf.", metavar="PATH")
    ] = None
    logx: Annotated[bool, option("Output", "Draw x on a log axis.", "--logx")] = False
    logy: Annotated[bool, option("Output", "Draw y on a log axis.", "--logy")] = False
    report: Annotated[
        Text, option("Output", "Write a self-contained HTML page.", metavar="PATH")
    ] = None
    save: Annotated[
        Text, option("Output", "Save the (best) fit as JSON, for predict.", metavar="PATH")
    ] = None
    out: Annotated[
        Text, option("Output", "Write the table: .csv, .tsv or .xlsx.", metavar="PATH")
    ] = None

    decimal: Annotated[
        Text, option("Reading", "The decimal mark, . or , where the file is ambiguous.")
    ] = None
    dayfirst: Annotated[
        bool | None,
        option("Reading", "The order of dates such as 03/04/2024.", "--dayfirst/--monthfirst"),
    ] = None
    na: Annotated[Texts, option("Reading", "A value that means missing. Repeat for more.")] = None
    encoding: Annotated[Text, option("Reading", "The text encoding, if it is unusual.")] = None
    sep: Annotated[Text, option("Reading", "The separator: a character, tab or space.")] = None
    sheet: Annotated[Text, option("Reading", "The worksheet, by name or position.")] = None
    table: Annotated[
        Text, option("Reading", "One of several tables, from 1, or all to stack them.", metavar="N")
    ] = None
    header_line: Annotated[
        int | None, option("Reading", "The header's line, from 1, or 0 for none.")
    ] = None
    skip_footer: Annotated[
        int | None, option("Reading", "How many rows to leave out at the end.")
    ] = None

    @property
    def asks_for_limits(self) -> bool:
        return bool(self.interval or self.derive or self.level is not None)

    def intervals(self) -> "Intervals":
        from jaxfit.inference.intervals import Intervals

        level = 0.95 if self.level is None else self.level
        return Intervals(level, cast("Method", self.interval or "wald"), seed=self.seed)


def with_request(command: Callable) -> Callable:
    """Give a command all the options of `Request`, which it receives as its first argument."""
    common = inspect.signature(Request).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def spread(**arguments: Any) -> Any:
        return command(Request(**{name: arguments.pop(name) for name in common}), **arguments)

    every = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *common.values())]
    spread.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    spread.__annotations__ = {p.name: p.annotation for p in every}
    return spread
