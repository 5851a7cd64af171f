"""The node cache: unpacked layers and installers' downloads, on a node's own disk."""
