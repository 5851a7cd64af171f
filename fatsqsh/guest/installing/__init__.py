"""Runs pip or uv, and knows what the job's Python has installed."""
