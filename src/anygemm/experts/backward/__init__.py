"""The steps of an MoE layer's backward pass that its forward pass lacks. `nn.Experts` puts them together."""
