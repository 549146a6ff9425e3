"""The commands. They exit with 0 for a good fit, 1 for a doubtful one and 2 for bad input."""

import gc
import os
import re
import sys
import warnings
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer

import jaxfit as jf
from jaxfit.cli.options import Request, Texts, option, with_request
from jaxfit.cli.paths import check_paths
from jaxfit.errors import printable

if TYPE_CHECKING:
    from jaxfit.cli.estimates import Fitted
    from jaxfit.results.comparison import Comparison

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_MODEL = "A built-in (see: jaxfit models) or a formula such as 'a*exp(-k*x) + c'."
_SOLVERS = "auto, lstsq, lm, or an optimizer of Optax such as sgd, adam or lbfgs."
Model = Annotated[str, option("Model", _MODEL, "--model", "-m")]
By = Annotated[
    Texts, option("Model", "Fit each group in this column. Repeat for more.", metavar="COL")
]
Shared = Annotated[
    Texts, option("Model", "A parameter that all groups have in common.", metavar="NAME")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Fit curves to the columns of a table, with no starting values.

    \b
    Examples:
      jaxfit fit run.csv --model power_law --plot fit.png
      jaxfit compare run.csv -x rate -y loss --report ranking.html
    """
    if version or not context.invoked_subcommand:
        print(f"jaxfit {jf.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
@with_request
def fit(
    request: Request,
    model: Model,
    solver: Annotated[str, option("Model", _SOLVERS)] = "auto",
    by: By = None,
    shared: Shared = None,
) -> int:
    """Fit one model, to all rows or to each group.

    \b
    Examples:
      jaxfit fit run.csv --model 'a*x^b' --bounds b=0: --save fit.json
      jaxfit fit runs.xlsx -x rate -y loss --model power_law --by run --shared b
      jaxfit fit all.csv -x v=speed -x L=depth -y loss --model 'k*L*v^n'
    """
    from jaxfit.cli import inputs

    _check(request, by, shared)
    arguments = inputs.fit_arguments(request, by)
    arguments["solver"] = solver
    if by:
        groups = jf.fit_groups(model, shared=inputs.split_commas(shared), **arguments)
        return _deliver(request, groups)
    return _deliver(request, jf.fit(model, **arguments))


@app.command()
@with_request
def compare(
    request: Request,
    model: Annotated[Texts, option("Model", f"{_MODEL} Repeat for more.", "--model", "-m")] = None,
    by: By = None,
    shared: Shared = None,
    try_shared: Annotated[
        Texts,
        option(
            "Model",
            "Rank with and without sharing these: b, or a,b. Repeat for more choices.",
            metavar="NAMES",
        ),
    ] = None,
) -> int:
    """Rank several models or, with none given, the built-ins that suit the data.

    \b
    Examples:
      jaxfit compare run.csv -x rate -y loss -m quadratic -m power_law
      jaxfit compare runs.csv -m forchheimer -m power_law --by run --try-shared b
    """
    from jaxfit.cli import inputs

    _check(request, by, shared or try_shared)
    arguments = inputs.fit_arguments(request, by, several_noises=True)
    for text in model or ():
        jf.models.as_model(text)  # A misspelt model is bad input, not a failed fit.
    always = inputs.split_commas(shared)
    tried = [inputs.split_commas([*always, names]) for names in try_shared or ()]
    ranking = jf.compare_models(
        model or None, shared=[always, *tried] if tried else always, **arguments
    )
    return _deliver(request, ranking)


@app.command()
@with_request
def solvers(
    request: Request,
    model: Model,
    solver: Annotated[Texts, option("Model", f"{_SOLVERS} Repeat for more.")] = None,
    starts: Annotated[int | None, option("Model", "How many starts: 20 by default.")] = None,
) -> int:
    """Race solvers from the same starts, each at its best learning rate.

    \b
    Example:
      jaxfit solvers run.csv --model quadratic --solver sgd --solver lstsq
    """
    from jaxfit.cli import inputs

    _check(request)
    arguments = inputs.fit_arguments(request)
    race = jf.compare_solvers(
        model, solvers=inputs.split_commas(solver) or None, starts=starts, **arguments
    )
    return _deliver(request, race)


@app.command(context_settings={"ignore_unknown_options": True})
def predict(
    result: Annotated[str, typer.Argument(help="A fit saved with --save.", metavar="RESULT.json")],
    values: Annotated[
        list[str],
        typer.Argument(
            help="Values of x. Join several predictors with commas.", metavar="VALUE..."
        ),
    ],
    level: Annotated[float, typer.Option(help="The band's level.")] = 0.95,
    band: Annotated[str, typer.Option(help="confidence or prediction.")] = "confidence",
    sigma: Annotated[
        float | None, typer.Option(help="Of new points, after a weighted fit.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Of new points, after a binomial fit.")] = None,
    json: AsJson = False,
    out: Annotated[str | None, typer.Option(help="Write the table: .csv, .tsv or .xlsx.")] = None,
) -> int:
    """Evaluate a saved fit, with its band.

    \b
    Example:
      jaxfit predict fit.json 10 20 50 --band prediction
    """
    from jaxfit.cli.prediction import Band, deliver_predictions

    check_paths(result, {"--out": out})
    loaded = jf.load(result)
    deliver_predictions(loaded, values, Band(band, level, sigma, trials), json, out)
    return int(not loaded.success)


@app.command()
def models(json: AsJson = False) -> None:
    """List the built-in models. Join their names with + to add them."""
    listed = {
        name: {"equation": model.equation, "doc": model.doc}
        for name, model in jf.models.BUILT_IN.items()
    }
    listed["polynomial(n)"] = {
        "equation": "c0 + c1*x + ... + cn*x**n",
        "doc": "A polynomial of degree n.",
    }
    if json:
        return print(dumps(listed, indent=2))
    return print(
        "\n".join(
            f"{name:23} {entry['equation']}\n{'':23} {entry['doc']}"
            for name, entry in listed.items()
        )
    )


def _check(request: Request, by: Texts = None, shared: Texts = None) -> None:
    if by and request.save:
        raise jf.InputError("--save takes one fit. For groups, write their table with --out.")
    if shared and not by:
        raise jf.InputError("Sharing a parameter needs groups. Name their column with --by.")
    written = {f"--{name}": getattr(request, name) for name in ("plot", "report", "save", "out")}
    check_paths(request.file, written)


def _deliver(request: Request, result: "Fitted | Comparison") -> int:
    from jaxfit.cli.outputs import deliver  # only now, so that bad input doesn't wait for JAX

    return deliver(request, result)


def run(arguments: list[str]) -> int:
    """The exit status. An error is one line, and never a traceback."""
    try:
        return app(arguments, prog_name="jaxfit", standalone_mode=False, obj=arguments) or 0
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except Exception as error:
        expected = isinstance(error, jf.InputError | jf.ModelError)
        text = str(error) if expected else f"{type(error).__name__}: {error}"
        if hasattr(error, "format_message"):
            text = f"{error.format_message()} See --help."
        text = re.sub(r"\n\s*", "; ", re.sub(r":\n\s*", ": ", text))
        print(f"jaxfit: {printable(text)}", file=sys.stderr)
        return 2


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs harmless notes.
    gc.set_threshold(1_000_000)  # More objects than the imports make: scanning those is slow.
    warnings.simplefilter("ignore")  # The verdict is in the output.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
