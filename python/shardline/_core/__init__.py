"""The public Engine and its optimizer."""
