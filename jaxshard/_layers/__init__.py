"""Finds the forward pass in a step, and the layers in the forward pass. All on jaxprs.

microbatches ─► forward ─► detect ─► recompute
"""
