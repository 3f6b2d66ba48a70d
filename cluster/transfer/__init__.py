"""KV between replicas. One takes, one gives, and whatever fails is computed instead."""
