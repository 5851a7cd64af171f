"""Answers a request: hit, lock, look again, bake, fall back."""
