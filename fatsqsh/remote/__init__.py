"""Everything that uses the network from the host. A lookup imports none of it."""
