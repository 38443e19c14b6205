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
        (functions.short_gelu, lambda x: x * (1 + _erf(x / 2**0.5)) / 2, 1e-7, 7.1e-5),
        (functions.nearest, np.rint, 0, 0),
        (functions.floor, np.floor, 0, 0),
        (functions.softplus, lambda x: np.logaddexp(x, 0), 6e-6, 0),
        (functions.sine, np.sin, 0, 3e-7),
        (lambda x: functions.sine(x, 1), np.cos, 0, 3e-7),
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


def test_the_logarithm_of_every_kind_of_float():
    x = np.concatenate([np.geomspace(1e-45, 3.4e38, 9999), np.linspace(0.5, 2, 999), [0, -0.0, -1, np.inf]], dtype="f")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(functions.log(Formula.input(0)).evaluate([x]), np.log(x.astype(float)), 3e-7)


def test_the_short_softmax():
    x = np.random.default_rng(0).normal(0, 4, (50, 30)).astype(np.float32)
    exact = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True)
    np.testing.assert_allclose(functions.softmax(Formula.input(0), short=True).evaluate([x]), exact, 2.1e-4)
