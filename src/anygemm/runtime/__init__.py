"""From a checked call to a launch: back-end choice, plans, compilation and the launchers."""

from anygemm.runtime import sources  # noqa: F401 - it takes its digest on import.
