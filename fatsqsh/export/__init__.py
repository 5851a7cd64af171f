"""An entry in the forms that pyxis can start: a fat image, and a stub."""
