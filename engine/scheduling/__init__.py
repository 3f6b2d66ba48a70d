"""Which tokens each step computes. It knows sequences and blocks, and no model."""
