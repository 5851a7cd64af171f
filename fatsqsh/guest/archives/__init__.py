"""Readers of tar and zip archives, and the one writer of their members."""
