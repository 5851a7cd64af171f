"""Marks for the cases of a test."""

import pytest


def stress(*values, **options):
    """A case that `make test` leaves to `make stress` and CI."""
    return pytest.param(*values, marks=pytest.mark.stress, **options)


def first_is_quick(cases):
    """`make test` runs the first of these cases, and leaves the others to `make stress` and CI."""
    first, *others = cases
    return [first, *(stress(*case) if type(case) is tuple else stress(case) for case in others)]
