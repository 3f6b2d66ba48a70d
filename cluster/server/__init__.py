"""The process behind `shoal serve`: it starts or joins Ray, deploys, and owns the terminal."""
