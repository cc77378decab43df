"""Links are told apart by kind, while pickles keep names and native code keeps numbers."""

import re

import pytest

from skshap_gpu._forest._links import EXPIT, Link, LinkKind
from skshap_gpu._layout._link_steps import Opcode
from skshap_gpu._machine._native import source_files

# Released pickles hold these names.
STORED_NAMES = {
    "identity": LinkKind.IDENTITY,
    "probability": LinkKind.PROBABILITY,
    "logistic": LinkKind.LOGISTIC,
    "logistic per class": LinkKind.LOGISTIC_PER_CLASS,
    "logistic per target": LinkKind.LOGISTIC_PER_TARGET,
    "softmax": LinkKind.SOFTMAX,
    "log": LinkKind.LOG,
    "log1p": LinkKind.LOG1P,
    "softplus": LinkKind.SOFTPLUS,
    "square root": LinkKind.SQUARE_ROOT,
    "anomaly score": LinkKind.ANOMALY_SCORE,
    "expectile gaps": LinkKind.EXPECTILE_GAPS,
    "hinge": LinkKind.HINGE,
    "mean and log deviation": LinkKind.MEAN_AND_LOG_DEVIATION,
}


@pytest.mark.parametrize(("name", "kind"), STORED_NAMES.items())
def test_a_stored_name_gives_its_kind_and_is_stored_again_as_plain_text(name, kind):
    link = Link.from_name(name, 2.0, None, False)
    assert link == Link(kind, 2.0)
    assert (type(link.name), link.name) == (str, name)


@pytest.mark.parametrize("name", ["other", "sorted quantiles", "a wrapper's calibration"])
def test_any_other_name_keeps_its_stages(name):
    link = Link.from_name(name, 1.0, (EXPIT,), True)
    assert link == Link.other(name) != Link.other("another")
    assert (link.name, link.stages, link.gives_probabilities) == (name, (EXPIT,), True)


def test_each_operation_of_the_header_has_its_opcode():
    declared = re.findall(r"\bk(\w+) = (\d+)", source_files()["model/records.h"])
    ours = {opcode.name.replace("_", ""): opcode.value for opcode in Opcode}
    assert ours == {name.upper(): int(number) for name, number in declared}
