"""Pipelines as plain numbers: the order of tasks, their timing, and where to cut.

tasks ─► simulate ─► partition ─► ilp ─► cuts
"""
