"""Finds which boxes of the sources fill a box of a destination. It knows no devices or files.

boxes.py        the arithmetic of boxes
tensors.py      lazy tensors, which trace a box back to the sources
operations.py   applies one statement to lazy tensors
scope.py        runs all statements in order, and expands their macros
short_names.py  lets a name leave out the `.value` of an NNX variable
following.py    maps optimizer state as its weight is mapped
resolve.py      finds and checks the lazy tensor of each destination
remapping.py    the public `Remapping`, which takes `shards.py` and answers in `pieces.py`
"""
