"""Turns a recipe and a source into steps. It runs on the host, and starts no container."""
