"""What describes and maintains a cache: listings, explanations, statistics and checks."""
