"""Reads a reply, token by token, into reasoning, text and calls."""
