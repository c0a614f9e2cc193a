"""DeepSpeed's API on top of the public Engine."""
