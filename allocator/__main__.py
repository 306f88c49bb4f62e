from allocator.cli import app

app(prog_name="allocator")
