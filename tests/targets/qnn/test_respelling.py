"""What is written for the NPU in another way computes the same. This needs no simulator."""

import numpy as np
import onnx
import pytest

from quantkit.graph.fixing import with_fixed_shapes
from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.save import to_proto
from quantkit.graph.upgrade import upgrade
from quantkit.targets.qnn.respelling import respell
from tests.graph.support import run
from tests.quantization.networks import images
from tests.targets.qnn.random_graphs import random_graph
from tests.targets.qnn.traps import TRAPS


def check_respelled(model, x):
    upgrade(normal := normalize(load(model)), 21)
    respell(fixed := with_fixed_shapes(normal, {"x": x.shape}))
    onnx.checker.check_model(proto := to_proto(fixed), full_check=True)
    np.testing.assert_allclose(run(proto, {"x": x}), run(model, {"x": x}), atol=1e-4, strict=True)


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_in_float(name):
    check_respelled(TRAPS[name].model, *TRAPS[name].samples(1))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_graph_in_float(seed):
    model, shape = random_graph(seed)
    check_respelled(model, *images(1, shape=shape))
