"""Tries this machine on a model with random weights: `shoal doctor`, and the GPU benchmark."""
