"""A build, in reading order: bake, tarball, base, importer, workshop, fast, layers, plain."""
