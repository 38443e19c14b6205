"""How much each effort level does. Every step has a field, so that the ablation can leave it out."""

from dataclasses import dataclass, replace

from quantkit.plan.upgrades import Kind


@dataclass(frozen=True)
class Effort:
    """The defaults are those of `--effort default`."""

    # Unless told how many, at most this many samples are read, spread over the data. None reads all.
    most_read: int | None = None
    # Samples that are kept from the stream, and backward passes over them that measure sensitivity.
    samples: int = 128
    probes: int = 8
    # A small model gets more passes, up to this many values of its tensors in all.
    probed_values: int = 100_000_000
    # Whether the range method is `auto` unless one is named. Otherwise it is `minmax`.
    trims_outliers: bool = True
    headroom: bool = True
    trims_flat_ends: bool = True
    equalizing_rounds: int = 40
    stretches_gates: bool = True
    upgrades: tuple[Kind, ...] = tuple(Kind)
    fits: bool = True
    # A fit on fewer samples has to beat rounding without any.
    trusted_samples: int = 64
    refits: bool = True
    feeds_errors_on: bool = True
    corrects_bias: bool = True
    follows_clamps: bool = True
    spares_logits: bool = True
    # A layer is fitted on at most this many positions, and on at most this many inputs at once.
    rows: int = 4096
    block: int = 1280
    # The price of time and the harmless noise, as multiples of those in tuning.py. Unfitted layers make up for no
    # earlier error, so with `fast` an upgrade gains more than its estimate.
    price: float = 1.0
    harmless: float = 1.0


_UNFITTED = Effort(fits=False, trims_outliers=False, price=0.5)
EFFORTS = {
    "fast": replace(_UNFITTED, most_read=64, samples=32, probes=2, probed_values=0, equalizing_rounds=12),
    "default": Effort(),
    "max": Effort(samples=512, probes=32, equalizing_rounds=64, rows=12288, block=4608, price=0.25, harmless=1 / 16),
}
