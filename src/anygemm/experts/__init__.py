"""A mixture-of-experts layer and its steps: routing, the activation, and the weighted sum."""
