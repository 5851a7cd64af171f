"""Enroot and bubblewrap behind one small protocol, and the root file systems that they start."""
