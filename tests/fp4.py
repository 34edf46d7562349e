"""Random FP4 operands in each form that checkpoints have, and their exact values."""

import torch

import anygemm
from oracle import FP8, exact_values, pack_scales

FP4 = torch.float4_e2m1fn_x2
UE8M0 = torch.float8_e8m0fnu
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
SCALE_FORMS = ("float32", "uint8", "e8m0", "words", "row-major words")
SPREADS = ("close", "wide", "fractions", "mixed")


def random_fp4(shape, device, seed=0, spread="close", block=(1, 32)):
    """uint8 data for `shape` values, and FP32 scales. "mixed" has a few far ones among close ones."""
    generator = torch.Generator(device).manual_seed(seed)
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), generator=generator, device=device, dtype=torch.uint8)
    counts = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    exponents = torch.randint(123, 127, counts, generator=generator, device=device, dtype=torch.int32)
    if spread in ("wide", "mixed"):
        far = torch.randint(97, 157, counts, generator=generator, device=device, dtype=torch.int32)
        is_far = torch.rand(counts, generator=generator, device=device) < (1 if spread == "wide" else 0.005)
        exponents = far.where(is_far, exponents)
        exponents.view(-1)[-1] = 150
    scales = (exponents << 23).view(torch.float32)
    if spread == "fractions":
        scales = scales * (1 + torch.rand(counts, generator=generator, device=device))
    return data, scales


def random_nvfp4(shape, device, seed=0):
    """Prepared, with a global scale for each row that keeps a product as large as its input, and its values."""
    data, scales = random_fp4(shape, device, seed, "fractions", (1, 16))
    generator = torch.Generator(device).manual_seed(seed)
    scales = (scales * 256).to(FP8)
    factors = (1 + torch.rand(shape[:-1], generator=generator, device=device)) / (256 * shape[-1] ** 0.5)
    weight = anygemm.prepare((data, scales), anygemm.Format(FP4, FP8, (1, 16), factors))
    return weight, fp4_values((data, scales), (1, 16)) * factors[..., None]


def unscaled(data):
    pairs = data.view(torch.uint8).int()
    table = torch.tensor(E2M1, device=data.device)
    return torch.stack([table[pairs % 16], table[pairs // 16]], -1).flatten(-2)


def fp4_values(pair, block=(1, 32)):
    """In FP64, for FP32 or UE8M0 scales."""
    return exact_values((unscaled(pair[0]), pair[1].float()), block)


def accepted(scale_form, k):
    """A single word of MXFP4 needs a recipe, so its bytes stand in for it."""
    return "e8m0" if "words" in scale_form and k <= 128 else scale_form


def stored(pair, scale_form, dtype=torch.uint8):
    """A pair whose scales are FP32 powers of two, in another form."""
    data, scales = pair[0].view(dtype), pair[1]
    if scale_form in ("uint8", "e8m0"):
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(UE8M0 if scale_form == "e8m0" else torch.uint8)
    elif scale_form != "float32":
        scales = pack_scales(scales.flatten(0, -2)).unflatten(0, scales.shape[:-1])
        scales = scales.contiguous() if scale_form == "row-major words" else scales
    return data, scales
