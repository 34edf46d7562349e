from benchmarks.race.command import app

app(prog_name="python -m benchmarks.race")
