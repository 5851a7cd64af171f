"""Performs a plan's steps in a builder's container.

This package is shipped as a zip file and runs on the image's Python, which may be as old as 3.8.
The host imports from it only what describes a step, its request and its answer.
"""
