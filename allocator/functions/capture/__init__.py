"""Captures a function as graphs with eager calls between them, and replays those."""
