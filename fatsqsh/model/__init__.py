"""What is asked for and what is answered: requests, recipes, keys, results and manifests."""
