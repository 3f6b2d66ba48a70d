"""KV that has left the pool: in host memory, on disk, or on its way between replicas."""
