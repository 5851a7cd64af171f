"""The command line: the only package that prints. One module for each group of commands."""
