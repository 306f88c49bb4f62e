"""Arrays that other processes can open.

The process that made an array is its **owner**. It runs a server, from which a **reader** gets the
driver's handles, and which keeps the array for as long as the reader has a **hold** on it.
"""
