"""DeepGEMM's process-wide settings. Those that anygemm has too are the ones of `anygemm.configure`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anygemm.core.checks import check_count, check_flag, is_number
from anygemm.core.device import TARGETS
from anygemm.core.errors import bad_argument
from anygemm.core.settings import Settings, assign, configure, configured, current
from anygemm.gemm.grouped import check_alignment

# vLLM takes this for its quantisation block too, and its Hopper kernels need rows padded to it.
_CONTIGUOUS_ALIGNMENT = 128


@dataclass
class _Remembered:
    """What DeepGEMM has as settings and anygemm does not."""

    alignment: int = _CONTIGUOUS_ALIGNMENT
    tc_util: int = 100


_remembered = _Remembered()


def set_num_sms(num_sms: int) -> None:
    """Let kernels use at most this many SMs. 0 gives them the whole GPU again."""
    configure(num_sms=check_count("set_num_sms", "num_sms", num_sms))


def get_num_sms() -> int:
    """The SMs that kernels may use on the current GPU. With no GPU, the limit that was set or else an H100's count."""
    limit = _settings().num_sms
    if not torch.cuda.is_available():
        return limit or TARGETS["sm90"].sms  # Clients subtract the SMs that they reserve, so 1 would not do.
    sms: int = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    return min(limit or sms, sms)


def set_pdl(enabled: bool) -> None:
    """Let a kernel start while the one before it finishes (SM90 and later)."""
    configure(pdl=check_flag("set_pdl", "enabled", enabled))


def get_pdl() -> bool:
    return bool(_settings().pdl)


def use_deterministic_algorithms(enabled: bool) -> None:
    """Make a row's bits independent of the other rows in its batch."""
    configure(deterministic=check_flag("use_deterministic_algorithms", "enabled", enabled))


def get_deterministic_algorithms() -> bool:
    return _settings().deterministic


def set_compile_mode(mode: int) -> None:
    """In mode 1, calls in every thread compile their kernels and launch none: they write nothing. 0 is the default.

    A sweep over M plans only a sample of its calls. On AMD nothing is compiled ahead.
    """
    if not is_number(mode) or mode not in (0, 1):
        raise bad_argument("set_compile_mode", "mode", "be 0 or 1", repr(mode))
    assign(compile_only=bool(mode))


def get_compile_mode() -> int:
    return int(_settings().compile_only)


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    _remembered.alignment = check_alignment("set_mk_alignment_for_contiguous_layout", alignment)


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple of rows on which each group starts in a contiguous layout."""
    return _remembered.alignment


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The alignment to choose, which is 128 for every workload."""
    return _CONTIGUOUS_ALIGNMENT


def set_tc_util(percent: int) -> None:
    """A hint that is only remembered: anygemm does not throttle tensor cores. 0 resets it to 100."""
    if check_count("set_tc_util", "percent", percent) > 100:
        raise bad_argument("set_tc_util", "percent", "be at most 100", percent)
    _remembered.tc_util = int(percent) or 100


def get_tc_util() -> int:
    return _remembered.tc_util


def set_ignore_compile_dims(ignore: bool) -> None:
    """A hint with no effect: `compiled_dims` is always ignored."""
    check_flag("set_ignore_compile_dims", "ignore", ignore)


def set_block_size_multiple_of(multiple: int | Sequence[int]) -> None:
    """A hint with no effect: it narrows DeepGEMM's choice of tiles. Takes one multiple, or one each for M and N."""
    for each in multiple if isinstance(multiple, (tuple, list)) and len(multiple) == 2 else (multiple,):
        check_count("set_block_size_multiple_of", "multiple, or each of a pair,", each, least=1)


def shutdown() -> None:
    """Has no effect: anygemm holds nothing that must be released before the process ends."""


def _settings() -> Settings:
    return configured() if torch.compiler.is_dynamo_compiling() else current()
