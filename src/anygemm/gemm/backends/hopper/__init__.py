"""The SM90 back end: one warp-specialised main loop, with schedulers and epilogues that plug into it."""
