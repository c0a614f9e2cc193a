"""Converts the checkpoints of DeepSpeed and of the stock Hugging Face Trainer."""
