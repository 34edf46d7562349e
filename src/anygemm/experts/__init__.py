"""A mixture-of-experts layer and its steps: sorting by expert, the activation, and the weighted sum."""
