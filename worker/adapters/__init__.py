"""LoRA adapters: their files, what they mean for one model, and their way onto the ranks."""
