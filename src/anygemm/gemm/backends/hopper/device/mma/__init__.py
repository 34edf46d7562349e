"""What a consumer warpgroup does with the stages of a tile, for formats that the tensor cores read directly."""
