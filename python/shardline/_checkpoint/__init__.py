"""The parts of checkpoints and exports that require PyTorch."""
