"""MaxText's own training step. `docs/maxtext.md` says how to install what these tests need."""
