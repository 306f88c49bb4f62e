"""`explain`: what keeps a function from being graphed, and which calls inside it could be."""
