"""A `ragged_dot` on a backend with no kernel for it.

XLA copies the rows once for each group, zeroes those of other groups in each copy, and multiplies
them all. So the FLOPs, the traffic and the memory all grow by the number of groups on the device.
"""

from jaxshard._program.graph import Graph, Trait

from ..groups import Grouping, Place


def masked_copies(graph: Graph, grouping: Grouping, index: int) -> tuple[Place, ...]:
    """The copies of op `index`'s operands that have rows: the left one, or both in a gradient."""
    op, member = graph.ops[index], grouping.members[index]
    if Trait.RAGGED not in op.traits:
        return ()
    left, right, sizes = (member.operand(graph, op, position) for position in range(3))
    is_gradient = len(right.tensor.shape) <= len(left.tensor.shape)
    stack = grouping.origins[op.results[0]] if is_gradient else right
    copied = (left, right) if is_gradient else (left,)
    return tuple(_by_group(rows, stack, sizes.tensor.shape[-1]) for rows in copied)


def _by_group(rows: Place, stack: Place, groups: int) -> Place:
    """`rows` with a new first dimension, which is split as that of `stack` is."""
    view = (
        dim + 1 if dim >= 0 else 0 if at == 0 else dim for dim, at in zip(rows.view, stack.view)
    )
    tensor = rows.tensor._replace(shape=(groups, *rows.tensor.shape))
    return Place(rows.group, tuple(view), tensor)
