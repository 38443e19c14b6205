"""Other ways to write the nodes that the NPU refuses, fails on or gets wrong. Each was found on its simulator."""

from quantkit.targets.qnn.respelling.nodes import respell

__all__ = ["respell"]
