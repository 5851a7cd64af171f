"""Stands for a training program."""
