"""The variables by which a fallback reaches its source, besides FATSQSH_TARBALL."""

HEADER_VARIABLE = "FATSQSH_TARBALL_HEADER"
CHECKOUT_VARIABLE = "FATSQSH_CHECKOUT"  # the snapshot or the directory, as the container sees it
