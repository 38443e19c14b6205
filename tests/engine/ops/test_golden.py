import pytest

from quantkit.engine.ops.acl_support import acl_refusal
from quantkit.engine.ops.convolution import Convolution
from tests.engine.golden import golden_cases


@pytest.mark.parametrize(("rounding", "count"), [("acl", 162), ("acl-24", 152)])
def test_references_match_acl(rounding, count):
    cases = list(golden_cases(rounding))
    assert len(cases) == count
    for case in cases:
        case.check(case.operator.reference(*case.inputs))


def test_layers_that_acl_ran_count_as_accepted():
    layers = [case.operator for case in golden_cases("acl") if isinstance(case.operator, Convolution)]
    assert [acl_refusal(layer) for layer in layers] == [None] * 110
