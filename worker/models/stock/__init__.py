"""Any conventional decoder, as transformers' own modules on Shoal's kernels and paged attention."""
