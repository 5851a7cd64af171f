"""Turns a Dockerfile into stages and their steps. Where builders differ, BuildKit decides."""
