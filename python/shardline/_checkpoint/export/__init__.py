"""Derives the layout of an export by tracing the model's own save function on rank 0."""
