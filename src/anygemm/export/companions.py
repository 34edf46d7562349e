"""The files that go with a model's weights. A training folder also holds data, logs and keys, so they are named."""

import fnmatch
from pathlib import Path

from anygemm.core.errors import ArgumentError
from anygemm.models.statements.files import FILES

_SETTINGS = (
    *("config.json", "generation_config.json", "*processor_config.json", "adapter_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "chat_template*", "*.jinja"),
)
_TOKENIZER = (
    *("tokenizer*", "*vocab*.json", "*vocab*.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("tekken.json", "normalizer.json", "emoji.json", "dict.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken"),
)
_PAPERS = ("*.md", "LICEN[CS]E*", "Licen[cs]e*", "licen[cs]e*", "NOTICE*", "Notice*")
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")  # transformers applies one that lies beside a model.
_CODE = "*.py"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5", ".msgpack", ".ot")
_NAMES = (*_SETTINGS, *_TOKENIZER, *_PAPERS)

HUB_PATTERNS = (*_NAMES, *(f"*/{name}" for name in _NAMES), *_ADAPTER, _CODE)


def find_companions(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files to copy, from the folder and those of its subfolders that hold no weights; and what is left."""
    top = _entries(folder)
    candidates = [path for path in top if path.name not in FILES]
    for inner in map(_entries, top):
        candidates += [] if any(path.suffix in _WEIGHTS for path in inner) else inner
    copied = [path for path in candidates if _is_named(path, (*_NAMES, *_ADAPTER))]
    if absent := next((path for path in copied if not path.is_file()), None):
        raise ArgumentError(f"{absent} is no file, or links to one that is gone")
    configs = [folder / "config.json", *(path for path in copied if path.match("*config*.json"))]
    if any(b'"auto_map"' in path.read_bytes() for path in configs):  # The model or its tokenizer has code of its own.
        copied += [path for path in candidates if _is_named(path, (_CODE,))]
    entered = {path.parent for path in copied} - {folder}
    seen = [path for path in candidates if path.parent in (folder, *entered)]
    return copied, [path for path in seen if path not in entered and path not in copied]


def _entries(folder: Path) -> list[Path]:
    """None of a file, or of a closed folder such as lost+found."""
    return sorted(path for path in folder.glob("*") if not path.name.startswith((".", "__pycache__")))


def _is_named(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(path.name, pattern) for pattern in patterns) and not path.is_dir()
