"""Marks for the cases of a test."""

import pytest


def stress(*values, **options):
    """A case that `make test` leaves to `make stress` and CI."""
    return pytest.param(*values, marks=pytest.mark.stress, **options)
