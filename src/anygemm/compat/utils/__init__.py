"""The names of `deep_gemm.utils`: those of its modules."""

from anygemm.compat.utils.dist import *
from anygemm.compat.utils.layout import *
from anygemm.compat.utils.math import *
