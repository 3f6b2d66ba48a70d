"""Draft heads: one small layer that guesses the next tokens from the model's hidden states."""
