"""The debug mode, which finds writes outside an array and writes to an array that was freed.

- `cache` has the cache of an allocator with `debug=True`, and its quarantine. Start there.
- `_debug` has the compiled steps that each allocation and each free take.
- `captured` guards the arrays that a capture allocates.
- `findings` turns the kernel's reports into errors.
"""
