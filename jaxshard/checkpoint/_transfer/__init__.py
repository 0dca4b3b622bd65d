"""Moves data between checkpoints and pytrees of sharded arrays.

trees.py        a pytree as arrays by key, and `abstract`
requests.py     which boxes of a checkpoint this process needs
reading.py      reads those into host arrays
load.py         puts them on the devices, where `dry_run.py` only lists them
save.py         writes a tree, with `export.py` to run statements in reverse
initialize.py   makes arrays in their shardings, with no checkpoint
additions.py    has `initialize` make what a checkpoint lacks, for `load`
stages.py       converts a pipeline's arrays, for `save` and `initialize`
"""
