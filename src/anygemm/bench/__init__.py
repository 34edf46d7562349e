"""The benchmark: families of cases, timed beside whichever peers are installed."""
