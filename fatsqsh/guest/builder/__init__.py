"""What only a builder runs. It is left out of the install script, which has to stay small."""
