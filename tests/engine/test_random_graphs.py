import pytest

from tests.engine.models import check
from tests.engine.random_graphs import random_graph


# On 766, ONNX Runtime's optimizer would round an output that a Transpose and a quantizer also read.
@pytest.mark.parametrize("seed", [*range(40), 766])
def test_the_engine_equals_onnx_runtime(seed):
    check(random_graph(seed), N=1 + seed % 3)
