from math import erf

import numpy as np
import pytest

from quantkit.engine.ops import functions
from quantkit.engine.ops.formula import Formula

_erf = np.vectorize(erf)


@pytest.mark.parametrize(
    ("function", "exact", "relative", "absolute"),
    [
        (functions.exp, np.exp, 6e-6, 0),
        (functions.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 6e-6, 0),
        (functions.tanh, np.tanh, 2e-6, 0),
        (functions.erf, _erf, 0, 1.2e-6),
        (functions.gelu, lambda x: x * (1 + _erf(x / 2**0.5)) / 2, 1e-7, 1.2e-6),
        (functions.nearest, np.rint, 0, 0),
    ],
)
def test_accuracy(function, exact, relative, absolute):
    x = np.concatenate([np.linspace(-80, 80, 641), np.linspace(-6, 6, 9999), np.geomspace(1e-9, 1, 99)], dtype="f")
    formula = function(Formula.input(0))
    np.testing.assert_allclose(formula.evaluate([x]), exact(x.astype(float)), relative, absolute)
    assert np.isnan(formula.evaluate([np.float32([np.nan])])).all()


def test_infinities():
    ends, x = [np.float32([-np.inf, np.inf])], Formula.input(0)
    assert functions.exp(x).evaluate(ends).tolist() == [0, np.inf]
    assert functions.sigmoid(x).evaluate(ends).tolist() == [0, 1]
    assert functions.softmax(x).evaluate([np.float32([-np.inf, 3])]).tolist() == [0, 1]
