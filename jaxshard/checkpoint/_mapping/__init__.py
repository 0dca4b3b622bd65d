"""The remapping engine. It moves no data, and knows nothing of JAX or of files."""
