"""The command line: the only package that prints. One module for each group of commands."""

import gc

# A call mostly imports modules, which leaves no garbage. Looking for it would take 6% of a lookup.
gc.set_threshold(100_000)
