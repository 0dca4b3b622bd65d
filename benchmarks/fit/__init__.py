"""Fits the cost model's figures to measurements, and to the compilers' recorded scores."""
