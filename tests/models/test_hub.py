"""Hub ids, with a stand-in for huggingface_hub."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import anygemm
from anygemm.models.checkpoint import read_checkpoint
from anygemm.models.sources import hub
from configs import QWEN3_30B, save
from headers import CONFIG, attention, checkpoint, size_of, stacked

TENSORS = stacked(attention(), attention())


class Hub:
    def __init__(self, snapshot):
        self.snapshot, self.requests, self.failure = snapshot, [], None

    def snapshot_download(self, name, revision, allow_patterns):
        assert all(pattern.endswith(".json") for pattern in allow_patterns)
        self.requests.append((name, revision))
        if name != "org/name":
            raise OSError("404 Client Error")
        return str(self.snapshot)

    def get_safetensors_metadata(self, name, revision):
        self.requests.append((name, revision))
        if self.failure:
            raise self.failure
        tensors = {
            name: SimpleNamespace(dtype=tensor[0], shape=list(tensor[1:]), data_offsets=(8, 8 + size_of({0: tensor})))
            for name, tensor in TENSORS.items()
        }
        return SimpleNamespace(files_metadata={"model.safetensors": SimpleNamespace(tensors=tensors)})


@pytest.fixture
def remote(tmp_path, monkeypatch):
    (tmp_path / "commit").mkdir()
    stand_in = Hub(save(tmp_path / "commit", CONFIG))
    monkeypatch.setitem(sys.modules, "huggingface_hub", stand_in)
    monkeypatch.setattr(hub, "is_installed", lambda _: True)
    monkeypatch.chdir(tmp_path)
    return stand_in


def test_an_id_gives_what_its_folder_would(remote, tmp_path):
    assert read_checkpoint("org/name@v2").matrices == read_checkpoint(checkpoint(tmp_path, TENSORS)).matrices
    assert remote.requests == [("org/name", "v2"), ("org/name", "commit")]


def test_only_weights_that_are_all_in_the_cache_spare_the_requests(remote):
    checkpoint(remote.snapshot, TENSORS)
    assert (read_checkpoint("org/name").notes, len(remote.requests)) == ((), 1)
    (remote.snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "absent"}}))
    assert (read_checkpoint("org/name").notes, len(remote.requests)) == ((), 3)


def test_a_cached_config_serves_offline(remote):
    save(remote.snapshot, QWEN3_30B)
    remote.failure = ConnectionError("offline mode is enabled")
    found = read_checkpoint("org/name")
    assert (found.source, "offline mode is enabled" in found.notes[0]) == ("the config", True)


@pytest.mark.parametrize("model", ["commit/typo", "./org/name", "name", "a/b/c", "org/config.json", Path("org/name")])
def test_a_mistyped_path_is_not_sent_to_the_hub(remote, model):
    with pytest.raises(anygemm.ArgumentError, match="cannot read"):
        read_checkpoint(model)
    assert remote.requests == []


def test_an_id_that_cannot_be_read_says_what_to_do(remote, monkeypatch):
    with pytest.raises(anygemm.ArgumentError, match=r"no folder org/other.*404 Client Error.*hf auth login"):
        read_checkpoint("org/other")
    monkeypatch.setattr(hub, "is_installed", lambda _: False)
    with pytest.raises(anygemm.ArgumentError, match=r"no folder org/name.*install anygemm\[models\]"):
        read_checkpoint("org/name")
