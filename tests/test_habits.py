"""What Python's users and their editors expect of every public name."""

import doctest
import inspect

import pytest

import jaxfit as jf

CALLS = [jf.fit, jf.fit_batch, jf.fit_groups, jf.compare_models, jf.compare_solvers]


@pytest.mark.parametrize("call", CALLS[1:], ids=lambda call: call.__name__)
def test_every_call_spells_out_the_arguments_of_fit(call):
    own, common = (inspect.signature(each).parameters for each in (call, jf.fit))
    not_applicable = {"solver", "search"} if call is jf.compare_solvers else set()
    for name, argument in common.items():
        if argument.kind is argument.KEYWORD_ONLY and name not in not_applicable:
            assert own[name].default == argument.default
            assert own[name].annotation is not argument.empty


def test_every_public_member_has_a_docstring():
    bare = []
    for name in jf.__all__:
        public = getattr(jf, name)
        members = {"": public}
        if inspect.isclass(public) and not issubclass(public, Exception):
            own = (vars(base) for base in public.__mro__ if base.__module__.startswith("jaxfit"))
            members |= {k: v for each in own for k, v in each.items() if k[0] != "_"}
        described = {k: v for k, v in members.items() if callable(v) or hasattr(v, "__get__")}
        bare += [f"{name}.{k}" for k, v in described.items() if not inspect.getdoc(v)]
    assert bare == []


@pytest.mark.parametrize("call", [*CALLS, jf.curve_fit], ids=lambda call: call.__name__)
def test_the_main_calls_have_an_example_that_runs(call):
    (example,) = doctest.DocTestFinder().find(
        call, globs={**{c.__name__: c for c in CALLS}, "jf": jf, call.__name__: call}
    )
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed
