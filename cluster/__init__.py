"""Serving on Ray: gateway, router, replicas and the command line."""
