"""Takes a step apart into blocks: small programs, each of one layer, wherever that may be placed.

Layers that are alike share their programs, so the cost of planning and compiling a model follows
the number of its kinds of layer, not its depth.

step ─► stacks ─┬─► passes ─┬─► cut ─► instructions
                └─► outer ──┘
"""
