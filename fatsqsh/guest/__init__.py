"""The code that runs inside the container, in a build and in a job that fell back.

`fatsqsh.runtime.script` joins these modules into one file for the image's Python. So they use only the standard library of
Python 3.8, import each other by `from fatsqsh.guest.<module> import <names>`, and share one space of names.
"""
