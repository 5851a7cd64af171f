"""Where bases and tarballs come from: their freshness, and how they are fetched."""
