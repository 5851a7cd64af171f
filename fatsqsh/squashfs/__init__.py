"""Reads and writes the tables of squashfs 4.0 images. It knows nothing of caches or containers."""
