"""Graphed functions and loops, built on captures that can be cut for an eager call."""
