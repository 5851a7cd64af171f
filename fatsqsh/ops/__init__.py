"""Operations that inspect and maintain a cache: listings, explanations, pruning and checks."""
