"""One copy of the model: an engine and its ranks, as a Ray Serve replica."""
