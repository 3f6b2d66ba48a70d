"""Speculation that no request asks for: what to guess, and when a guess is worth checking."""
