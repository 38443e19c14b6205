"""The multiply kernel for pruned weights. A block is one vector of weights, and blocks of zeros are left out."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.finish import Finisher
from quantkit.engine.kernels.code.tile import PANEL_HEADER, Tile

FIRST_BLOCKS = 3  # The place, in a panel's header, of where each vector's blocks start and where the last one's end.


def multiply_sparse(
    b: Emitter,
    cpu: Cpu,
    tile: Tile,
    *,
    source: Value,
    source_rows: Value,
    target: Value,
    target_rows: Value,
    rows: Value,
    step_offsets: Value,
    panels: Value,
    panel_count: Value,
    panel_size: Value,
    blocks: Value,
    block_steps: Value,
    bounds: Value,
) -> None:
    """As `multiply`, but the weights are in `blocks`, each with its step in `block_steps`, and not in the panels.

    An input is used by few blocks, so a tile's rows stay in the L1 cache while all the panels pass over them.
    """
    finisher = Finisher(b, cpu, tile.form, bounds)
    with b.loop(rows, tile.rows) as start:
        first = start.at_most(rows - tile.rows)
        own = [first + row for row in range(tile.rows)]
        with b.loop(panel_count) as index:
            header = panels + index * panel_size
            origin, bias, columns = source + b.offset(header, 0), header + PANEL_HEADER, []
            inputs = [origin + b.offset(source_rows, row) for row in own]
            for v in range(tile.vectors):
                totals = [Variable(b.load(bias + v * cpu.width, I32, cpu.lanes)) for _ in own]
                begin, end = (b.offset(header, FIRST_BLOCKS + v + side) for side in (0, 1))
                with b.when(end > begin), b.loop(end - begin) as block:
                    offset = b.offset(step_offsets, b.offset(block_steps, begin + block))
                    weights = b.load(blocks + (begin + block) * cpu.width, I32, cpu.lanes)
                    for total, address in zip(totals, inputs, strict=True):
                        (x,) = tile.dot.operands(address + offset, cpu.lanes)
                        total.value = tile.dot.apply(total.value, x, weights)
                columns.append([total.value for total in totals])
            targets = [target + b.offset(header, 1) + b.offset(target_rows, row) for row in own]
            parameters = finisher.parameters(bias + tile.vectors * cpu.width, tile.vectors)
            finisher.store(list(zip(*columns, strict=True)), parameters, targets, b.offset(header, 2))
