"""How a latent cache stores its slots, as byte offsets and strides. Only this file knows the models' records."""

from typing import NamedTuple

import torch

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.views import ALIGNMENT, View, row_major


class Field(NamedTuple):
    """Item i of the slot at position p lies `offset + p * slot_stride + i * item_stride` bytes into its page."""

    items: int = 0
    offset: int = 0
    slot_stride: int = 0
    item_stride: int = 0  # The size of an item, except in a 16-bit cache whose rows are not contiguous.


class Cache(NamedTuple):
    """A slot is a row of `codes.items` quantised columns and then `tail.items` 16-bit ones.

    Slot s is at position `s % page_size` of page `s // page_size`. Where slots are evenly spaced across the caller's
    pages, those are described as one page. In a quantised cache, each slot's codes and tail start on 16 bytes.
    """

    memory: View  # [pages, bytes of a page], uint8.
    slots: int
    page_size: int
    page_stride: int  # In bytes, and 0 for one page.
    tail: Field  # In q's dtype. In a cache that is not quantised, it is the whole row.
    codes: Field = Field()  # E4M3. Column c is `codes[c] * scales[c // scale_block]`.
    scales: Field = Field()  # Items past those that the codes use are padding.
    scale_dtype: torch.dtype | None = None  # FP32 or UE8M0.
    scale_block: int = 0

    @property
    def width(self) -> int:
        return self.codes.items + self.tail.items

    @property
    def is_quantized(self) -> bool:
        return self.codes.items > 0

    @property
    def is_paged(self) -> bool:
        """If not, a slot's number is its position, and finding it takes no division."""
        return self.page_size < self.slots

    def view(self, field: Field, dtype: torch.dtype) -> View:
        """One field of every slot, as [pages, page size, items]."""
        memory, strides = self.memory, (self.page_stride, field.slot_stride, field.item_stride)
        return memory._replace(
            shape=(memory.shape[0], self.page_size, field.items),
            strides=tuple(stride // dtype.itemsize for stride in strides),
            dtype=dtype,
            aligned=memory.aligned and field.offset % ALIGNMENT == 0,
            offset=memory.offset + field.offset,
        )


def _v32_page(memory: View, slots: int, page_size: int, page_stride: int) -> Cache:
    """DeepSeek-V3.2 and GLM-5: each record is 512 codes, 4 FP32 scales and 64 BF16 values."""
    codes, scales, tail = Field(512, 0, 656, 1), Field(4, 512, 656, 4), Field(64, 528, 656, 2)
    return Cache(memory, slots, page_size, page_stride, tail, codes, scales, torch.float32, 128)


def _v4_page(memory: View, slots: int, page_size: int, page_stride: int) -> Cache:
    """DeepSeek-V4: 448 codes and 64 BF16 values for each slot, and then 7 UE8M0 scales and a spare byte for each."""
    codes, scales, tail = Field(448, 0, 576, 1), Field(8, 576 * page_size, 8, 1), Field(64, 448, 576, 2)
    return Cache(memory, slots, page_size, page_stride, tail, codes, scales, UE8M0, 64)


_PAGES = {656: _v32_page, 584: _v4_page}  # By the bytes of a record.


def record_width(record_bytes: int) -> int:
    """The columns of a record, or 0 for an unknown one. The size may be symbolic, and so is only compared."""
    no_memory = View(0, (), (), torch.uint8)
    return next((page(no_memory, 0, 0, 0).width for size, page in _PAGES.items() if size == record_bytes), 0)


def describe_rows(operation: str, name: str, tensor: View) -> Cache:
    """A cache of 16-bit rows, with any strides."""
    pages = _as_pages(operation, name, tensor).as_bytes()
    (count, page_size, width), (page_stride, slot_stride, item_stride) = pages.shape, pages.strides
    slots = count * page_size
    if page_size == 1:
        slot_stride = page_stride
    if count <= 1 or page_stride == page_size * slot_stride:
        count, page_size, page_stride = 1, slots, 0
    reach = (page_size - 1) * slot_stride + (width - 1) * item_stride + tensor.dtype.itemsize if pages.numel else 0
    memory = pages._replace(shape=(count, reach), strides=(page_stride, 1))
    return Cache(memory, slots, page_size, page_stride, Field(width, 0, slot_stride, item_stride))


def describe_records(operation: str, name: str, tensor: View) -> Cache:
    """A cache of FP8 records, whose last axis says which kind they are."""
    check_dtype(operation, name, tensor.dtype, (torch.uint8,))
    pages = _as_pages(operation, name, tensor)
    (count, page_size, record_bytes), page_stride = pages.shape, pages.strides[0]
    if record_bytes not in _PAGES:
        expected = f"have records of {' or '.join(map(str, _PAGES))} bytes along its last axis"
        raise bad_argument(operation, name, expected, f"shape {list(tensor.shape)}")
    slots, page_stride = count * page_size, page_stride if count > 1 else 0
    axes = zip(pages.shape[1:], pages.strides[1:], row_major(pages.shape[1:]), strict=True)
    if slots and any(size > 1 and stride != dense for size, stride, dense in axes):
        raise bad_argument(operation, name, "be contiguous within each page", f"strides {list(tensor.strides)}")
    if slots and (page_stride % ALIGNMENT or not pages.aligned):
        found = f"a page stride of {page_stride}" if pages.aligned else "a first page that does not"
        raise bad_argument(operation, name, f"have pages that start on multiples of {ALIGNMENT} bytes", found)
    memory = pages._replace(shape=(count, page_size * record_bytes), strides=(page_stride, 1))
    cache = _PAGES[record_bytes](memory, slots, page_size, page_stride)
    if all(page_stride == page_size * field.slot_stride for field in (cache.codes, cache.scales, cache.tail)):
        memory = memory._replace(shape=(1, memory.numel), strides=(0, 1))
        return cache._replace(memory=memory, page_size=slots, page_stride=0)
    return cache


def _as_pages(operation: str, name: str, tensor: View) -> View:
    """As [pages, page size, last axis]. A matrix has pages of one slot, and engines keep an axis for the key head."""
    shape, strides = tensor.shape, tensor.strides
    if tensor.ndim == 2:
        shape, strides = (shape[0], 1, shape[1]), (strides[0], 0, strides[1])
    elif tensor.ndim == 4 and shape[2] == 1:
        shape, strides = (*shape[:2], shape[3]), (*strides[:2], strides[3])
    if len(shape) != 3:
        expected = "have shape [slots, row] or [pages, page size, row], with or without an axis of 1 before the last"
        raise bad_argument(operation, name, expected, list(tensor.shape))
    check_lengths(operation, name, (shape[0] * shape[1], shape[2]))
    return tensor._replace(shape=shape, strides=strides)
