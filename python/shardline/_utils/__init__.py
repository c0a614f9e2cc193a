"""Utilities that depend on no other sub-package."""
