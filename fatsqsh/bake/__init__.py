"""Answers a request (hit, lock, look again, build, fall back), and turns steps into an image."""
