"""The HTTP front, which every dialect's routes share."""
