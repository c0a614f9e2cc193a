"""Rendezvous, and communication hooks written in Python."""
