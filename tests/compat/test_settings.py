import threading

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings


def test_the_sm_budget_is_lowered_and_reset():
    whole = torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 132
    assert compat.get_num_sms() == whole
    compat.set_num_sms(7)
    assert (compat.get_num_sms(), settings.current().num_sms) == (7, 7)
    compat.set_num_sms(0)
    assert compat.get_num_sms() == whole


@pytest.mark.gpu
def test_the_sm_budget_stops_at_the_gpu():
    whole = compat.get_num_sms()
    compat.set_num_sms(whole + 1)
    assert compat.get_num_sms() == whole


@pytest.mark.parametrize(
    ("setter", "getter", "field"),
    [
        (compat.set_pdl, compat.get_pdl, "pdl"),
        (compat.use_deterministic_algorithms, compat.get_deterministic_algorithms, "deterministic"),
    ],
)
def test_flags_are_the_native_settings_of_the_whole_process(setter, getter, field):
    for value in (True, False):
        thread = threading.Thread(target=setter, args=(value,))
        thread.start()
        thread.join()
        assert getter() is getattr(settings.current(), field) is value


def test_alignment_starts_at_128_and_the_advice_stays_there():
    getters = [getattr(compat, f"get_{axes}_alignment_for_contiguous_layout") for axes in ("mk", "m", "k")]
    assert [getter() for getter in getters] == [128] * 3
    compat.set_mk_alignment_for_contiguous_layout(64)
    assert [getter() for getter in getters] == [64] * 3
    advise = compat.get_theoretical_mk_alignment_for_contiguous_layout
    assert advise() == advise(3) == advise(expected_m=8, num_groups=64) == 128


def test_hints_change_no_setting():
    before = settings.current()
    compat.set_tc_util(80)
    compat.set_ignore_compile_dims(True)
    compat.set_block_size_multiple_of(16)
    compat.set_block_size_multiple_of((16, 32))
    compat.shutdown()
    assert (compat.get_tc_util(), settings.current()) == (80, before)
    compat.set_tc_util(0)
    assert compat.get_tc_util() == 100


@pytest.mark.parametrize(
    ("setter", "value"),
    [
        (compat.set_num_sms, -1),
        (compat.set_num_sms, 1.5),
        (compat.set_pdl, "yes"),
        (compat.set_compile_mode, 2),
        (compat.use_deterministic_algorithms, None),
        (compat.set_mk_alignment_for_contiguous_layout, 0),
        (compat.set_mk_alignment_for_contiguous_layout, 2**15 + 1),
        (compat.set_tc_util, 101),
        (compat.set_ignore_compile_dims, "nk"),
        (compat.set_block_size_multiple_of, (8, 0)),
        (compat.set_block_size_multiple_of, (8, 8, 8)),
    ],
)
def test_bad_values_are_refused_under_the_name_of_the_setter(setter, value):
    with pytest.raises(anygemm.ArgumentError, match=f"^{setter.__name__}: "):
        setter(value)
