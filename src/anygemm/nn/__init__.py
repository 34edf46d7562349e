"""Layers that load block-FP8 checkpoints and train in FP8."""

from anygemm.nn.conversion import convert
from anygemm.nn.dense import linear
from anygemm.nn.experts import Experts
from anygemm.nn.grouped import grouped_linear
from anygemm.nn.layer import Linear

__all__ = ["Experts", "Linear", "convert", "grouped_linear", "linear"]
