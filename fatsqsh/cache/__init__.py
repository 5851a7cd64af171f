"""The cache directory: the only state that callers share."""
