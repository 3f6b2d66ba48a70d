"""What runs next: options, block pool, scheduler and decoding. Importing it loads no torch."""
