"""Reads requirements as pip does, tells what they depend on, and writes them out again."""
