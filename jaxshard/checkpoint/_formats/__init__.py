"""Checkpoints on disk. Their libraries are imported only when they are used."""
