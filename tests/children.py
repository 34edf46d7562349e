"""For tests that start Python again."""

# A first line for a short script. Collecting garbage among torch's objects takes a quarter of its time.
FEWER_COLLECTIONS = "import atexit, gc; gc.set_threshold(1_000_000); atexit.register(gc.freeze)\n"
