"""Reads collectives and memory off a compiled program."""
