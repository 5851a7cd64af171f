"""Reads a Dockerfile into a request, and builds its stages into layers."""
