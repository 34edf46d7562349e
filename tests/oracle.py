"""Random operands, guarded outputs, and the FP64 product that each element is held to."""

import math

import torch

FP8 = torch.float8_e4m3fn


def random_pair(shape, block, device, seed=0, power_of_two=False):
    """FP8 data, and FP32 scales that differ from block to block. `block` covers the last axes."""
    generator = torch.Generator(device).manual_seed(seed)
    block = (1,) * (len(shape) - len(block)) + tuple(block)
    counts = [-(-length // size) for length, size in zip(shape, block, strict=True)]
    data = (torch.randn(shape, generator=generator, device=device) * 64).clamp(-448, 448).to(FP8)
    exponents = torch.rand(counts, generator=generator, device=device) * 3 - 8
    scales = torch.exp2(exponents)
    return data, (scales.view(torch.int32) & 0x7F800000).view(torch.float32) if power_of_two else scales


def random_values(shape, device, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)


def exact_values(pair, block):
    data, scales = pair
    block = (1,) * (data.ndim - len(block)) + tuple(block)
    for axis, size in enumerate(block):
        scales = scales.index_select(axis, torch.arange(data.shape[axis], device=data.device) // size)
    return data.double() * scales.double()


def assert_product(out, a, b, a_block, b_block, addend=None):
    """Hold each element of `out` to `a @ b.T + addend`, for pairs with FP32 scales."""
    assert_plain_product(out, exact_values(a, a_block), exact_values(b, b_block), addend)


def assert_plain_product(out, a, b, addend=None):
    """The same for tensors, which may be batches of matrices."""
    left, right = a.double(), b.double()
    exact = left @ right.mT
    if addend is not None:
        exact = exact + addend.double()
    allowed = exact.abs() / 128 + 0.005 * (left.square() @ right.square().mT).sqrt()
    assert_within(out, exact, allowed)


def assert_exact_product(out, x, values, addend=0):
    """Far tighter than for FP8 tokens: it allows only for FP32 sums, and for the result's own rounding."""
    exact = x.double() @ values.T + addend
    rounding = torch.finfo(out.dtype).eps / 2 * exact.abs() + (2**-24 if out.dtype == torch.float16 else 0)
    assert_within(out, exact, rounding + 2e-6 * (x.double().abs() @ values.abs().T + abs(addend)))


def assert_within(out, exact, allowed):
    assert out.shape == exact.shape
    wrong = ~((out.double() - exact).abs() <= allowed)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.numel()} elements are wrong; {first} is {out[first]}, not {exact[first]}"
        )


def same_bits(x, y):
    as_bytes = [t.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8) for t in (x, y)]
    return x.shape == y.shape and x.dtype == y.dtype and torch.equal(*as_bytes)


class Guarded:
    """A NaN-filled `tensor` inside a buffer whose other elements, between its rows too, must stay as they are."""

    MARGIN = 4096
    SENTINEL = -7.0

    def __init__(self, shape, dtype, device, strides=None, offset=0):
        strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        reach = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        self._buffer = torch.full((reach + offset + 1 + 2 * self.MARGIN,), self.SENTINEL, dtype=dtype, device=device)
        self._place = (tuple(shape), tuple(strides), self.MARGIN + offset)
        self.tensor = self._buffer.as_strided(*self._place).fill_(math.nan)

    def check(self):
        outside = self._buffer.clone()
        outside.as_strided(*self._place).fill_(self.SENTINEL)
        assert (outside == self.SENTINEL).all(), "memory outside the output was written"


def restride(matrix, layout):
    """The same values in another layout, with NaN in the memory around them."""
    rows, columns = matrix.shape
    strides, offset = {
        "rows": ((columns, 1), 0),
        "columns": ((1, rows), 0),
        "padded rows": ((-(-columns // 16) * 16 + 16, 1), 0),
        "padded columns": ((1, -(-rows // 4) * 4 + 4), 0),
        "odd rows": ((columns + 3, 1), 0),
        "shifted": ((columns, 1), 1),
        "stepped": ((4 * columns, 2), 0),
    }[layout]
    elements = rows * strides[0] + columns * strides[1] + offset + 1
    memory = torch.full((elements * matrix.element_size(),), 0xFF, dtype=torch.uint8, device=matrix.device)
    return memory.view(matrix.dtype).as_strided((rows, columns), strides, offset).copy_(matrix)


def aligned(matrices, transposed=False):
    """The same values in rows, or else columns, that are contiguous and aligned, with NaN between them."""
    if transposed:
        return aligned(matrices.mT).mT
    *leading, columns = matrices.shape
    memory = matrices.new_full((*leading, columns // 16 * 16 + 16), math.nan)
    return memory[..., :columns].copy_(matrices)


def pack_scales(scales):
    """Powers of two as column-major int32 words of four exponents, with garbage in the unused bytes."""
    exponents = torch.nn.functional.pad(scales.view(torch.int32) >> 23, (0, -scales.shape[1] % 4), value=0xFF)
    return restride(exponents.to(torch.uint8).flatten().view(torch.int32).view(len(scales), -1), "padded columns")
