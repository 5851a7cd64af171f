"""The command line: the only package that prints. Each command is imported when called."""
