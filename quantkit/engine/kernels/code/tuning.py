"""What the planners weigh that differs between instruction sets.

x86's figures are timings on an AMD Zen 5. Arm's are estimates for the Cortex-A72, A76 and A710, by benchmarks/arm.py.
"""

from dataclasses import dataclass, replace
from math import inf


@dataclass(frozen=True)
class Tuning:
    tile_rows: tuple[int, ...]  # How many rows fit the registers in a tile 1, 2, ... vectors wide.
    bare_tile_rows: tuple[int, ...] = ()  # The same, if more fit where nothing but the multiplies needs registers.
    # A band's input and output should stay in the L2 cache. On Zen 5, 96 KiB to 768 KiB are within 2%, and larger bands
    # are fewer calls to plan. Arm's leave half of 512 KiB to weights, tables and staged copies.
    band_bytes: int = 384 * 1024
    # The largest depthwise kernel, and the fewest channels, at which sliding along the image beats staged lines.
    sliding: tuple[int, int] = (0, 0)
    transposes_for_tables: bool = False  # Whether that and vector look-ups beat scalar ones, with a table a channel.
    # From this many output channels on, a 1x1 layer makes its input signed once, and not in each panel.
    staged_channels: float = inf
    # Cycles for one vector of one position of a Winograd tile, in and out.
    transform_cycles: tuple[float, float] = (2.5, 3.5)
    fetch_cycles: float = 0.12  # For one byte of weights from beyond the L2 cache.
    # In steps of the dense kernel: a sparse block, whose inputs no other vector shares, and the ends of its loop.
    # On Zen 5, over eleven shapes and four instruction sets, half of the blocks ran 1.05 to 1.7 times as fast as all.
    sparse_costs: tuple[float, float] = (2.0, 2.0)

    def most_rows(self, vectors: int, bare: bool) -> int:
        return (self.bare_tile_rows if bare and self.bare_tile_rows else self.tile_rows)[vectors - 1]


AVX512 = Tuning((8, 8, 7, 6), sliding=(5, 16), transposes_for_tables=True)
AVX2 = Tuning((8, 6), sliding=(3, 32), transposes_for_tables=True)
PORTABLE = Tuning((4, 4))
NEON_DOT = Tuning((8, 8, 7, 5), (8, 8, 7, 6), 256 * 1024, sliding=(3, 16), staged_channels=64)
NEON_I8MM = replace(NEON_DOT, sparse_costs=(4.0, 4.0))
# The estimate sees no memory, and these boards' is slow. So Winograd's larger weights are assumed to come slowly.
NEON = Tuning((8, 8, 5, 4), (), 256 * 1024, transform_cycles=(6, 9), fetch_cycles=0.7)
