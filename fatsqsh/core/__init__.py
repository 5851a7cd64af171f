"""What every part needs: the request, recipe, key and answer; errors, processes and units."""
