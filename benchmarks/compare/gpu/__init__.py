"""The comparison that `make gpu-compare` runs: a sweep of batch shapes under a deadline."""
