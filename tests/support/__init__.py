"""Real images, servers, accounts and clusters for the tests."""
