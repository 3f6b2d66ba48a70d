"""The processes that share one model, and how they start."""
