"""Fits a conversation to whatever a chat template can render, so that none of it is lost."""
