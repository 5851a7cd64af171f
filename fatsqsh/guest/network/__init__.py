"""Downloads a tarball, with the standard library alone."""
