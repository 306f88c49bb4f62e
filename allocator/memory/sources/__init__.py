"""Where a cache's memory comes from: chunks, or pages that are mapped in ranges of addresses."""
