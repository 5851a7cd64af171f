"""Turns a recipe and a source into the steps that install them."""
