"""What a rank runs on: its memory, and how a step gets there."""
