"""The engine as a Python object, in the caller's process."""
