"""Runs a job's command in a container, with the install script before it."""
