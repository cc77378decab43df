"""The stubs that mypy reads, against the modules that were compiled."""

import ast
import re
from importlib.resources import files

import pytest

from skshap_gpu._machine._native import cpu_module, host_module

pytestmark = pytest.mark.parametrize(
    ("stub", "load"), [("_host.pyi", host_module), ("_cpu.pyi", cpu_module)]
)


def members_of(stub):
    source = files("skshap_gpu._machine").joinpath(stub).read_text()
    (protocol,) = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    functions = [node for node in protocol.body if isinstance(node, ast.FunctionDef)]
    arities = {each.name: len(each.args.posonlyargs + each.args.args) - 1 for each in functions}
    return arities, [node.target.id for node in protocol.body if isinstance(node, ast.AnnAssign)]


def takes(function, n_arguments):
    """A native function has no signature, but it counts its arguments before it reads any."""
    try:
        function(*[object()] * n_arguments)
    except (TypeError, ValueError) as error:
        return not re.search(r"number of arguments|takes (exactly|no)", str(error))
    return True


def test_the_same_names(stub, load):
    arities, constants = members_of(stub)
    assert {*arities, *constants} == {name for name in dir(load()) if not name.startswith("_")}


def test_the_same_numbers_of_arguments(stub, load):
    for name, arity in members_of(stub)[0].items():
        assert [n for n in range(16) if takes(getattr(load(), name), n)] == [arity], name
