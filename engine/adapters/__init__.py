"""Which LoRA adapters the ranks hold, and the requests that wait for one."""
