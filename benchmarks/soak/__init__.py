"""Mixed requests against a cluster of several nodes, while its parts are broken in turn."""
