"""Says in how many bits the file keeps the weights of float layers, of recurrences, and look-up tables."""

from collections.abc import Container

from quantkit.graph.edit import name_of
from quantkit.graph.layers import stored_weights
from quantkit.plan.placement import Placement
from quantkit.quantization import tuning
from quantkit.quantization.placement.placed import Placed


def stored_bits(placed: Placed, placement: Placement, wide: Container[str]) -> dict[str, int]:
    """By node name. Nodes that the user excludes, or that 8 bits would ruin, keep their exact weights.

    So do small ones, unless the file would have no integers at all, and `wide` ones on a target without 16 bits.
    """
    target, widths = placed.target, placed.target.stored_bits
    nodes = (n for n in placement.float_reasons if placed.excluded.get(name_of(n)) in (None, target.refusal(n)))
    sizes = {node: sum(array.size for array in stored_weights(node).values()) for node in nodes if widths}
    # Nothing is known of the noise of weights that were never to be multiplied as integers.
    unrated = {node for node in sizes if node not in placed.plain.roles}
    few = sum(map(sizes.__getitem__, unrated)) < tuning.SLIGHT_SIZE * sum(x.stored.size for x in placed.plain.layers)
    large = [node for node, size in sizes.items() if size >= tuning.FEWEST_STORED]
    if not (large or placement.layers):
        return {name_of(node): max(widths) for node, size in sizes.items() if size}
    bits = {name_of(node): 16 if node.name in wide or (few and node in unrated) else 8 for node in large}
    return {name: own for name, own in bits.items() if own in widths}
