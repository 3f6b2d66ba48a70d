"""The ranks' side of KV outside the pool: slots in host memory, and the layout of pages."""
