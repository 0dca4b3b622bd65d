"""Between checkpoints and pytrees of sharded arrays."""
