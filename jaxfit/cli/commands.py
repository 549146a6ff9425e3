"""The commands. They exit with 0 for a good fit, 1 for a doubtful one and 2 for bad input."""

import gc
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import jaxfit as jf
from jaxfit.cli.options import Request, Texts, option, with_request
from jaxfit.errors import printable

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_MODEL = "A built-in (see: jaxfit models) or a formula such as 'a*exp(-k*x) + c'."
_SOLVERS = "auto, lstsq, lm, sgd, adam or lbfgs."
Model = Annotated[str, option("Model", _MODEL, "--model", "-m")]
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
    by: Annotated[
        Texts, option("Model", "Fit each group in this column. Repeat for more.", metavar="COL")
    ] = None,
    shared: Annotated[
        Texts, option("Model", "A parameter that all groups have in common.", metavar="NAME")
    ] = None,
) -> int:
    """Fit one model, to all rows or to each group.

    \b
    Examples:
      jaxfit fit run.csv --model 'a*x^b' --bounds b=0: --save fit.json
      jaxfit fit runs.xlsx -x rate -y loss --model power_law --by run --shared b
      jaxfit fit all.csv -x v=speed -x L=depth -y loss --model 'k*L*v^n'
    """
    if by and request.save:
        raise jf.InputError("--save takes one fit. For groups, write their table with --out.")
    if shared and not by:
        raise jf.InputError("--shared needs groups. Name their column with --by.")
    inputs, outputs, arguments, keys = _begin(request, by or [])
    if not by:
        result = jf.fit(model, solver=solver, **arguments)
        outputs.deliver(request, result, result.table, lambda: outputs.fit_document(result), result)
        return int(not result.success or result.dof <= 0 or "unidentifiable" in result.flags)
    groups = jf.fit_groups(
        model, by=keys, shared=inputs.split_commas(shared), solver=solver, **arguments
    )

    def document() -> dict:
        names = ("params", "stderr", "n_omitted")
        whole = {"model": groups.equation, "success": groups.success.all(), "rss": groups.total_rss}
        whole |= {name: getattr(groups, name) for name in names} | {
            "groups": groups.to_frame().to_dict("records")
        }
        return whole | (
            {"shared": groups.shared.to_dict("index")} if shared and groups.success.any() else {}
        )

    outputs.deliver(request, groups, groups.to_frame, document, None)
    return int(
        (~groups.success | groups.flagged("unidentifiable") | groups.flagged("no_dof")).any()
    )


@app.command()
@with_request
def compare(
    request: Request,
    model: Annotated[Texts, option("Model", f"{_MODEL} Repeat for more.", "--model", "-m")] = None,
) -> int:
    """Rank several models or, with none given, the built-ins that suit the data.

    \b
    Example:
      jaxfit compare run.csv -x rate -y loss -m quadratic -m power_law
    """
    _, outputs, arguments, _ = _begin(request, [])
    for text in model or ():
        jf.models.as_model(text)  # A misspelt model is bad input, not a failed fit.
    return _deliver_comparison(
        outputs, request, jf.compare_models(model or None, **arguments), "models"
    )


@app.command()
@with_request
def solvers(
    request: Request,
    model: Model,
    solver: Annotated[Texts, option("Model", f"{_SOLVERS} Repeat for more.")] = None,
) -> int:
    """Run several solvers from the same start.

    \b
    Example:
      jaxfit solvers run.csv --model quadratic --solver sgd --solver lstsq
    """
    inputs, outputs, arguments, _ = _begin(request, [])
    comparison = jf.compare_solvers(model, solvers=inputs.split_commas(solver) or None, **arguments)
    return _deliver_comparison(outputs, request, comparison, "solvers")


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
    json: AsJson = False,
    out: Annotated[str | None, typer.Option(help="Write the table: .csv, .tsv or .xlsx.")] = None,
) -> int:
    """Evaluate a saved fit, with its band.

    \b
    Example:
      jaxfit predict fit.json 10 20 50 --band prediction
    """
    from jaxfit.cli import outputs
    from jaxfit.cli.prediction import print_predictions

    outputs.check_paths(result, {"--out": out})
    loaded = jf.load(result)
    print_predictions(loaded, values, {"kind": band, "level": level, "sigma": sigma}, json, out)
    return int(not loaded.success)


@app.command()
def models(json: AsJson = False) -> None:
    """List the built-in models. Join their names with + to add them."""
    from jaxfit.cli.outputs import print_json

    listed = {
        name: {"equation": model.equation, "doc": model.doc}
        for name, model in jf.models.BUILT_IN.items()
    }
    listed["polynomial(n)"] = {
        "equation": "c0 + c1*x + ... + cn*x**n",
        "doc": "A polynomial of degree n.",
    }
    if json:
        return print_json(listed)
    return print(
        "\n".join(
            f"{name:23} {entry['equation']}\n{'':23} {entry['doc']}"
            for name, entry in listed.items()
        )
    )


def _begin(request: Request, by: list[str]) -> tuple[Any, Any, dict, Any]:
    from jaxfit.cli import inputs, outputs

    outputs.check_paths(
        request.file,
        {f"--{name}": getattr(request, name) for name in ("plot", "report", "save", "out")},
    )
    inputs.use_compile_cache()
    return inputs, outputs, *inputs.fit_arguments(request, by)


def _deliver_comparison(outputs: Any, request: Request, comparison: Any, name: str) -> int:
    table = comparison.table
    sound = table.index[table["success"]]
    best = comparison[sound[0]] if len(sound) else None

    def document() -> dict:
        rows = table.reset_index().to_dict("records")
        return {
            "success": best is not None,
            "best": best and sound[0],
            name: rows,
            "fit": best and outputs.fit_document(best),
        }

    outputs.deliver(request, comparison, lambda: table, document, best)
    return int(best is None)


def run(arguments: list[str]) -> int:
    """The exit status. An error is one line, and never a traceback."""
    try:
        return app(arguments, prog_name="jaxfit", standalone_mode=False) or 0
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except Exception as error:
        expected = isinstance(error, jf.InputError | jf.ModelError)
        text = str(error) if expected else f"{type(error).__name__}: {error}"
        if hasattr(error, "format_message"):
            text = f"{error.format_message()} See --help."
        print(f"jaxfit: {printable(text)}", file=sys.stderr)
        return 2


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs harmless notes on cached kernels.
    gc.set_threshold(200_000)  # Collecting garbage slows the imports, and the exit too.
    warnings.simplefilter("ignore")  # The verdict is in the output.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
