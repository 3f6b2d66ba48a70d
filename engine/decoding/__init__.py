"""Decoding strategies. Each owns a group of sequences; the scheduler knows none of them."""
