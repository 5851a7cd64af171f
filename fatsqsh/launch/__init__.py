"""Runs a job's command in a container on this node, with the install script before it."""
