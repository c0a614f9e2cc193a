"""Translates forward and backward passes into calls of the native engine."""
