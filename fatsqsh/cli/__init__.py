"""The command line: the only package that prints. A command's module is imported when it is called."""
