import pytest

from tests.engine.golden import golden_cases
from tests.engine.kernels.harness import every_cpu, run_kernel


@every_cpu
@pytest.mark.parametrize("rounding", ["acl", "acl-24"])
def test_kernels_match_acl(cpu, rounding):
    for case in golden_cases(rounding):
        case.check(run_kernel(case.operator, case.inputs, cpu)[0])
