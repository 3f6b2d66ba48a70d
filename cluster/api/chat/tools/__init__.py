"""Tool calls: how models write them, how to read them back, and how to force one."""
