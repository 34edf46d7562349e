from concurrent.futures import ThreadPoolExecutor

import pytest

import anygemm
from anygemm.core import settings


@pytest.fixture(autouse=True)
def _restored(monkeypatch):
    monkeypatch.setattr(settings, "_configured", ())


def test_override_beats_configure_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("ANYGEMM_BACKEND", "Portable")
    assert settings.current().backend == "portable"
    anygemm.configure(backend="reference", num_sms=5)
    with anygemm.override(backend="auto"), anygemm.override(pdl=True):
        assert settings.current() == settings.Settings(backend=None, num_sms=5, pdl=True)
    assert settings.current() == settings.Settings(backend="reference", num_sms=5)


def test_other_threads_see_configure_but_not_override():
    anygemm.configure(num_sms=7)
    with anygemm.override(num_sms=9), ThreadPoolExecutor(1) as pool:
        assert pool.submit(settings.current).result().num_sms == 7


def test_the_fingerprint_follows_every_source(monkeypatch):
    seen = [settings.fingerprint()]
    for name, value in {"ANYGEMM_BACKEND": "auto", "ANYGEMM_ARCH": "86", "ANYGEMM_STRICT": "false"}.items():
        monkeypatch.setenv(name, value)
        seen.append(settings.fingerprint())
    anygemm.configure(pdl=True)
    with anygemm.override(deterministic=True):
        seen.append(settings.fingerprint())
    assert len({*seen, settings.fingerprint()}) == 6


@pytest.mark.parametrize(
    "change", [{"backend": "cuda"}, {"num_sms": -1}, {"num_sms": 2.0}, {"pdl": "no"}, {"arch": 75}, {"sms": 1}]
)
def test_a_bad_setting_changes_nothing(change):
    with pytest.raises(anygemm.ArgumentError, match=next(iter(change))):
        anygemm.configure(deterministic=True, **change)
    assert not settings.current().deterministic


def test_compiling_ahead_is_undecided_until_it_is_set(monkeypatch):
    monkeypatch.delenv("ANYGEMM_COMPILE_AHEAD", raising=False)
    assert settings.current().compile_ahead is None
    monkeypatch.setenv("ANYGEMM_COMPILE_AHEAD", "0")
    assert settings.current().compile_ahead is False
    anygemm.configure(compile_ahead=True)
    assert settings.current().compile_ahead


def test_a_fingerprint_keeps_the_settings_of_its_time(monkeypatch):
    monkeypatch.setenv("ANYGEMM_ARCH", "86")
    taken = settings.fingerprint()
    monkeypatch.setenv("ANYGEMM_ARCH", "89")
    anygemm.configure(pdl=True)
    assert (settings.current().arch, settings.resolve(taken).arch, settings.resolve(taken).pdl) == (89, 86, None)


@pytest.mark.parametrize(("word", "is_on"), [("1", True), ("Yes", True), ("on", True), ("0", False), ("OFF", False)])
def test_a_flag_takes_the_usual_words(monkeypatch, word, is_on):
    monkeypatch.setenv("ANYGEMM_STRICT", word)
    assert settings.current().strict is is_on


@pytest.mark.parametrize(
    "name", [f"ANYGEMM_{end}" for end in ("BACKEND", "ARCH", "STRICT", "COMPILE_AHEAD", "DETERMINISTIC")]
)
def test_a_bad_environment_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "fast")
    with pytest.raises(anygemm.ArgumentError, match=f"{name} to be .* got 'fast'"):
        settings.current()
