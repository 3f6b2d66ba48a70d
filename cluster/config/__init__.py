"""Every setting of a server, and the places that they come from."""
