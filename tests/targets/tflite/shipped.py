"""A quantized file, used as its summary tells a user to."""

import re

import numpy as np

import quantkit
from tests.graph.support import run
from tests.quantized_models import sqnr_db
from tests.targets.tflite.devices import in_litert


class Shipped:
    """For a model whose images have their channels first, unless `channels_last` names them."""

    def __init__(self, model, shape, path, channels_last=(), **options):
        xs = list(np.random.default_rng(2).normal(0.2, 1, (8, *shape)).astype(np.float32))
        self.summary = quantkit.quantize(model, xs, path, **{"effort": "fast"} | options).summary
        self.contents, self.expected = path.read_bytes(), run(model, {"x": xs[0]})
        self._moved = lambda port: port.layout == "NHWC" and port.name not in channels_last
        (port,) = self.summary.inputs
        x = np.moveaxis(xs[0], 1, -1) if self._moved(port) else xs[0]
        if port.scale:
            limits = np.iinfo(port.dtype)
            x = np.clip(np.rint(x / port.scale) + port.zero_point, limits.min, limits.max)
        self.feed = {"x": np.ascontiguousarray(x, port.dtype)}

    def row(self, label):
        return re.search(rf"^{label} +(.*)", str(self.summary), re.MULTILINE)[1]

    def runs_in(self, runtime):
        return runtime in self.row("Runs in").split(", ")

    def as_in_the_model(self, outputs):
        results = []
        for port, y in zip(self.summary.outputs, outputs, strict=True):
            y = (y.astype(np.float32) - port.zero_point) * port.scale if port.scale else y
            results.append(np.moveaxis(y.reshape(port.shape), -1, 1) if self._moved(port) else y.reshape(port.shape))
        return results

    def in_litert(self):
        return self.as_in_the_model(in_litert(self.contents, self.feed))

    def sqnr_db(self, outputs=None):
        """Of a runtime's outputs, or else of LiteRT's."""
        actual = self.in_litert() if outputs is None else self.as_in_the_model(outputs)
        assert [y.shape for y in actual] == [y.shape for y in self.expected]
        return min(sqnr_db([wanted], [y]) for wanted, y in zip(self.expected, actual, strict=True))
