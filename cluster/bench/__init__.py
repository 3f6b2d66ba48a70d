"""The load generator behind `shoal bench`. It knows nothing of the server but its protocol."""
