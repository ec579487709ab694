"""The Neural Engine with nothing in between: your own MIL text, weight files and bytes.

Nothing here pads, scales or checks results. A port `[N, C, H, W]` is little-endian, and each row
of `W` values starts at a multiple of 64 bytes.
"""

from milane._native import Engine, Kernel, blob_f16, blob_int8, quantize_int8

__all__ = ["Engine", "Kernel", "blob_f16", "blob_int8", "quantize_int8"]
