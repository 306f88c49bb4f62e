"""Memory on the host: offloading and restoring tags, the pinned pool, and uploads through it."""
