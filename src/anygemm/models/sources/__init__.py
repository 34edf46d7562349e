"""Where the names and shapes of a model's tensors come from: its headers, its config alone, or transformers."""
