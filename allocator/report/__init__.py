"""One self-contained page about a trace or a snapshot."""
