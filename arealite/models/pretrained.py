"""Finding a pretrained model, and refusing one whose files do not fit together."""

import hashlib
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import torch
import transformers

from arealite.config.options import user_path
from arealite.errors import InputError
from arealite.models.describe import describe
from arealite.models.files import WeightFiles
from arealite.models.spec import EMBEDDING, HEAD, VALUE_HEAD, ModelSpec

_ONE_FILE = "model.safetensors"
_WEIGHTS = ["model*.safetensors*"]
_DOWNLOADS = [
    "config.json",
    "generation_config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.*",
]


@dataclass
class Pretrained:
    spec: ModelSpec
    config: Any
    generation_config: Any
    tokenizer: Any

    def save_without_weights(self, folder: Path, dtype: str) -> None:
        self.config.dtype = dtype
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        # Its save_pretrained refuses sampling defaults that published models ship with.
        self.generation_config.to_json_file(folder / "generation_config.json")

    def fingerprint(self, with_weights: bool) -> str:
        """Of its shape, its tokens and the start of each tensor: quick at any size, and any training changes it."""
        spec, vocabulary = self.spec, sorted(self.tokenizer.get_vocab().items())
        shape = (spec.family, sorted(spec.shapes.items()), spec.norm_eps, [f"{f:.3g}" for f in spec.rope_frequencies])
        digest = hashlib.sha256(json.dumps([shape, vocabulary]).encode())
        files = WeightFiles(Path(spec.path))
        for name, sizes in sorted(files.shapes.items()) if with_weights else ():
            start = files.read_part(name, 0, slice(1)) if sizes else files.read(name)
            digest.update(start.flatten()[:4096].float().numpy().tobytes())
        return digest.hexdigest()

    def draw_weights(self, folder: Path, seed: int) -> None:
        """Write random weights, from which every process then starts."""
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(self.config, trust_remote_code=False).save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.spec.path = str(folder)


def open_pretrained(name: str, key: str = "actor", needs_weights: bool = True) -> Pretrained:
    """`name` is the value of `<key>.path`. A hub model is downloaded into the hub's cache."""
    try:
        folder = _locate(name, needs_weights)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise InputError("the model is quantized, which is not supported.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if (folder / "generation_config.json").exists():
            generation = transformers.GenerationConfig.from_pretrained(folder)
        else:
            generation = transformers.GenerationConfig.from_model_config(config)
        spec = describe(str(folder), config, _eos_ids(config.get_text_config(), generation, tokenizer))
        if needs_weights:
            _check_weights(spec, is_critic=key == "critic")
    except Exception as error:  # these libraries report a damaged file with errors of many unrelated types
        raise InputError(f"{key}.path={name}: {' '.join(str(error).split()):.500}") from None
    generation.eos_token_id = spec.eos_ids
    return Pretrained(spec, config, generation, tokenizer)


def _locate(name: str, needs_weights: bool) -> Path:
    folder = user_path(name)
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise InputError("no such directory.")
        if not sys.stderr.isatty() or isinstance(huggingface_hub.try_to_load_from_cache(name, _ONE_FILE), str):
            huggingface_hub.utils.disable_progress_bars()
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_DOWNLOADS + _WEIGHTS * needs_weights))
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            raise InputError(f"no such directory, and the Hugging Face hub did not serve it: {error}") from None
    if (folder / "adapter_config.json").exists():
        raise InputError("this is a LoRA adapter. A run's last checkpoint has the whole model in merged/.")
    if not (folder / "config.json").exists():
        raise InputError("the directory has no config.json. A run's model is in its checkpoints/step-N.")
    if not any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError("the directory has no tokenizer.")
    return folder


def _eos_ids(*sources: Any) -> list[int]:
    found: set[int] = set()
    for source in sources:
        if (ids := getattr(source, "eos_token_id", None)) is not None:
            found.update([ids] if isinstance(ids, int) else ids)
    return sorted(found)


def _check_weights(spec: ModelSpec, is_critic: bool) -> None:
    """transformers would fill a missing weight with random numbers, skip a spare one, and untie a head that differs."""
    files = WeightFiles(Path(spec.path))
    stored = files.shapes
    if not stored:
        raise InputError("the directory has no weights in safetensors format.")
    spec.has_value_head = stored.get(VALUE_HEAD) == (1, spec.hidden_size)
    wanted = {name: shape for name, shape in spec.shapes.items() if not (is_critic and name == HEAD)}
    if spec.foreign:  # its names change on loading, and are checked then
        if (missing := sum(map(math.prod, wanted.values())) - sum(map(math.prod, stored.values()))) > 0:
            raise InputError(f"config.json calls for {missing:,} more parameters than the weights have.")
        return
    for name, shape in wanted.items():
        if stored.get(name) != shape:
            raise InputError(f"config.json calls for {name} of shape {shape}; the weights have {stored.get(name)}.")
    for name in sorted(stored.keys() - wanted.keys() - {HEAD} - ({VALUE_HEAD} if is_critic else set())):
        if not name.endswith("rotary_emb.inv_freq"):
            raise InputError(f"the weights have {name}, for which config.json has no place.")
    if spec.tied_embeddings and HEAD in stored and not torch.equal(files.read(HEAD), files.read(EMBEDDING)):
        raise InputError("config.json ties the head to the embedding, but they differ. Set tie_word_embeddings false.")
