"""Code that runs only in the container.

This package is shipped as a zip file and runs on the image's Python, which may be as old as 3.8.
The host imports nothing from it.
"""
