"""The tuned CPU kernels: a small C library (in csrc/) behind the kernel interface."""
