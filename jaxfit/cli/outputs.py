"""Printing a result, and writing it to the files that a request names."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxfit.cli.estimates import Fitted
from jaxfit.cli.options import Request
from jaxfit.cli.outcome import Outcome, is_doubtful
from jaxfit.errors import InputError, printable
from jaxfit.files.output import write_atomically, write_table
from jaxfit.results.comparison import Comparison
from jaxfit.results.fit import FitResult

Writer = Callable[[str], None]


def deliver(request: Request, result: Fitted | Comparison) -> int:
    """Gives the exit status."""
    outcome = Outcome(request, result)

    def save(path: str) -> None:
        if isinstance(outcome.best, FitResult):
            return outcome.best.save(path)
        return print(
            f"jaxfit: No fit is sound, so {printable(path)} was not written.", file=sys.stderr
        )

    def plot(path: str) -> None:
        from jaxfit.cli.figures import picture

        write_atomically(path, picture(result, request, Path(path).suffix[1:].lower(), dpi=200))

    def report(path: str) -> None:
        from jaxfit.cli.report import page

        write_atomically(path, page(outcome).encode(errors="replace"))

    writers = [
        (request.out, lambda path: write_table(outcome.table(), path)),
        (request.save, save),
        (request.plot, plot),
        (request.report, report),
    ]
    write_and_print(writers, outcome.json() if request.json else outcome.text())
    return int(is_doubtful(result))


def write_and_print(writers: Iterable[tuple[str | None, Writer]], text: str) -> None:
    """One failure costs no other output. Files come first, as a closed pipe ends the program."""
    failures = []
    for path, write in writers:
        try:
            if path:
                write(path)
        except InputError as error:
            failures.append(
                str(error) if str(path) in str(error) else f"Can't make {path}. {error}"
            )
        except Exception as error:  # such as Matplotlib's, for values that an axis can't show
            failures.append(f"Can't make {path} ({type(error).__name__}: {error}).")
    print(text)
    if failures:
        raise InputError(" ".join(failures))
