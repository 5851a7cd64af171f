"""One module for each command. Its function `command` is what typer calls."""
