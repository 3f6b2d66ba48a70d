"""One kernel interface with three implementations: plain torch, CPU and Triton."""
