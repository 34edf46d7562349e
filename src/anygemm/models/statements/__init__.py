"""What a checkpoint's JSON files state about the format of each module."""
