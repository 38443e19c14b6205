"""How the engine runs a model."""

from dataclasses import dataclass
from typing import Literal

from quantkit.options.declare import option

Device = Literal["cpu", "gpu", "reference"]
Memory = Literal["normal", "low"]


@dataclass(frozen=True)
class EngineOptions:
    """The arithmetic, and where it runs."""

    threads: int | None = option(None, "CPU threads. All available cores unless given.", minimum=1, maximum=1024)
    rounding: Literal["acl", "acl-24", "onnx"] | None = option(
        None,
        "Whose rounding the engine follows: ACL 52 and later, ACL 24, or ONNX. Unless given it is acl, "
        "with ACL's biased Mul and pools only in a file that was made for ACL.",
    )
    device: Device = option("cpu", "Where the engine runs integer layers. 'reference' is plain numpy, and slow.")
    cpu: str | None = option(None, "The instruction set for the CPU kernels, such as avx2. The best one unless given.")
    memory: Memory = option("normal", "'low' keeps the weights of a weights-only model packed while it runs.")
