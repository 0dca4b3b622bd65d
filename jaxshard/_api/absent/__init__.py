"""Compiles for a machine that is not present, with its real compiler.

`compiler.py` starts `child.py` in a process of its own, since libtpu can be set up only once in a
process, and only before JAX starts. `machines.py` describes the machine as that compiler wants it.
"""
