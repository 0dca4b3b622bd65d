"""The statement language: from text to statements, and from macros to names."""
