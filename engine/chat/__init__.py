"""A conversation as a prompt, and a reply as reasoning, text and calls."""
