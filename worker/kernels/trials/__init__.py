"""Trials of a device's kernels: each runs one beside plain torch on the host, and raises if wrong.

A trial takes a real call's operands. It keeps their weights, strides and alignment, so that it runs
the very binaries that steps will, and makes up a few tokens and a small pool of its own.
"""
