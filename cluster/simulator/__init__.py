"""Replays a trace through the real scheduler, router and autoscaler, on a simulated clock."""
