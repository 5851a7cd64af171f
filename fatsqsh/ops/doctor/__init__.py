"""Finds out by trying whether this node can build and share."""
