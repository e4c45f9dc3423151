"""The one product, over a stack of weights that may be quantised."""

from pallas_kernels.matmul.api import matmul
from pallas_kernels.matmul.quantized import Quantized, panel_for, quantize

__all__ = ["Quantized", "matmul", "panel_for", "quantize"]
