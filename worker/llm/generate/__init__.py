"""transformers' `generate()` on top of the engine: arguments in, tensors out."""
