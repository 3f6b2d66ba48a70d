"""Images in prompts: their files, and their places among the tokens. No torch."""
