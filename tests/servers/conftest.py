"""Tests that need a real engine. They take minutes, so they run only with ANYGEMM_TEST_SERVERS=1."""

import os

collect_ignore_glob = [] if os.environ.get("ANYGEMM_TEST_SERVERS") else ["*.py"]

if not collect_ignore_glob:
    from servers.building import build, checkpoints, deadline, plug_in, reload  # noqa: F401 - fixtures.
