"""How several models divide hosts and GPUs."""
