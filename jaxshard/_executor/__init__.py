"""Runs a pipeline, and holds and moves the arrays that live on its stages."""
