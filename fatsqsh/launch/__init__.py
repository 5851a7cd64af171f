"""Runs a job's command in a container on this node, with the job script before it."""
