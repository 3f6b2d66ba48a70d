"""How Shoal's own processes talk to each other, and the TLS files of its ports."""
