"""Compiles for a machine that is not present, with its real compiler.

`compiler.py` runs `_program/compile_only.py` in a process of its own, since libtpu must be set up
before JAX starts. `machines.py` describes the machine as that compiler wants it.
"""
