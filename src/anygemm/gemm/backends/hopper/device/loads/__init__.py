"""How the producer warps bring operands and scales into the pipeline's stages."""
