"""The benchmark: `make bench`. docs/reference/performance.md describes the method."""
