"""Fetches bases and sources, and checks whether they have changed since a build."""
