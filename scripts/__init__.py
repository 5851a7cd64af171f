"""Tools for working on fatsqsh. They are not installed with it."""
