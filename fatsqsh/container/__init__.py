"""Enroot and bubblewrap behind one small protocol, and the roots that they start."""
