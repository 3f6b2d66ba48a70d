"""The HTTP and gRPC fronts. They serve any `Backend`, and import neither Ray nor torch."""
