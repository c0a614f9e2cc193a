"""Shared test utilities: the rank pool, small models and the PyTorch reference."""
