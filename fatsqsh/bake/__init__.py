"""Turns a recipe's steps into layers, and the layers into an image."""
