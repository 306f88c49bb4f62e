"""The best-fit heap, and the policy for chunks, streams and limits around it."""
