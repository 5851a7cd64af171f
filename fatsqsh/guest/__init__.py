"""The code that runs inside the container, in a build and in a job that fell back.

It travels as a zip file and runs on the image's Python. So it uses only the standard library of
Python 3.8, and `packaging` and `tomli`, which travel with it.
"""
