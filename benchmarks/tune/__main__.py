from benchmarks.tune.command import app

app(prog_name="python -m benchmarks.tune")
