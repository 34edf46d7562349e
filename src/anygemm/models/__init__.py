"""From a model's `config.json` to the shapes of its layers, and on to the kernels that serving them needs."""
