"""The cache of one device, with the sources of its memory and the policy that steers it."""
