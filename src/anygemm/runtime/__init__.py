"""From a checked call to a launch: back-end choice, plans, compilation and the launchers."""
