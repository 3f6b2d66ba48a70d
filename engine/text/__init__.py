"""Tokens as text, and files as text."""
