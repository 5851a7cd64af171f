"""Code that runs both on the host and in the container: the plan, and requirements.

Shipped to the container, so it may import only Python 3.8's library, `packaging` and `tomli`.
"""
