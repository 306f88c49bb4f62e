"""Connections to other libraries, one file each."""
