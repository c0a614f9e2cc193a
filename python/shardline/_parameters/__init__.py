"""Keeps the model's parameters consistent with the engine's storage."""
