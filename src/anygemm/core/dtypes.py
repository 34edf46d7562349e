"""The dtypes of quantised data, of its scales, and of plain arguments."""

import torch

FP8 = torch.float8_e4m3fn
FP4 = torch.float4_e2m1fn_x2
FP4_DTYPES = (FP4, torch.int8, torch.uint8)
FP4_PAIRS = torch.uint8  # How plans see FP4 data: two E2M1 codes a byte along K, the even one in the low half.
UE8M0 = torch.float8_e8m0fnu
PACKED_UE8M0 = torch.int32
NVFP4_WORDS = torch.uint32  # See `formats/nvfp4.py`.
SCALES_PER_WORD = 4
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
SCALE_DTYPES = (torch.float32, UE8M0, PACKED_UE8M0)
