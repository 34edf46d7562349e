"""Everything that knows a serving engine: one folder and one record for each.

To add one, write an `Engine` in a new folder and list it in `registry`. `import anygemm` loads the records, so a
folder's `__init__` must import nothing heavy: not its engine, Triton or `anygemm.compat`.
"""
