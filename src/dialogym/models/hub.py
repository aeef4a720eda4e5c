"""Pretrained Hugging Face models: fetching one of the right kind, and keeping it in a folder of ours."""

import hashlib
import inspect
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from dialogym.errors import DialogymError, import_extra

Kind = Literal["encoder", "causal", "gpt2", "t5", "classifier"]
_WANTED = {
    "encoder": "a text encoder like BERT. Try sentence-transformers/all-MiniLM-L6-v2",
    "causal": "a causal language model with an end token. Try distilbert/distilgpt2",
    "gpt2": "of the GPT-2 family, whose blocks RGRW extends. Try distilbert/distilgpt2",
    "t5": "of the Flan-T5 family. Try google/flan-t5-large",
    "classifier": "a classifier or reward model: it has no trained head for sequence classification. "
    'To ask a chat model for its opinion, use judge(model="...", rubric="...")',
}
_MODEL_FILES = re.compile(
    r".*(\.safetensors|config\.json|tokens?(_map)?\.json|\.model)|(token|vocab|merges|chat_temp).*"
)
_HEADS = re.compile("Classification|Reward|QuestionAnswering|MultipleChoice")
_HEAD_WEIGHT = re.compile(r"(score|classifier(\.out_proj)?)\.weight")
_ADAPTER = "adapter_config.json"


def library() -> Any:
    transformers = import_extra("transformers", "transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def identify(name: str | Path) -> str:
    """A hub model's commit, or a digest of a folder's weights, configuration, tokenizer and template."""
    with fetching(name) as source:
        if not Path(source).is_dir():
            found = _find(source, "config.json") or library().utils.cached_file(source, _ADAPTER)
            return Path(found).parent.name
        base = _adapter(source).get("base_model_name_or_path")
        digest = hashlib.sha256(identify(base).encode() if base else b"")
        for path in sorted(Path(source).iterdir()):
            if path.is_file() and _MODEL_FILES.fullmatch(path.name):
                with path.open("rb") as file:
                    digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


def _find(source: str, file: str, revision: str | None = None) -> str | None:
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return library().utils.cached_file(source, file, revision=revision, **quiet)


def _adapter(source: str, revision: str | None = None) -> dict[str, Any]:
    """peft's settings and the shapes of its weights, if the source holds an adapter and no model."""
    found = _find(source, _ADAPTER, revision)
    if not found or any(_find(source, f"model.safetensors{end}", revision) for end in ("", ".index.json")):
        return {}
    if not (weights := _find(source, "adapter_model.safetensors", revision)):  # peft would unpickle the other format
        raise DialogymError(f"The adapter {source} has no adapter_model.safetensors. Save it in that format.")
    with import_extra("safetensors", "transformers").safe_open(weights, "pt") as file:
        names = file.keys()
        shapes = {name.removeprefix("base_model.model."): file.get_slice(name).get_shape() for name in names}
    return json.loads(Path(found).read_bytes()) | {"shapes": shapes}


def _load(loader: Any, source: str, revision: str | None, **options: Any) -> Any:
    """From the source, or from its base model if it is an adapter."""
    if adapter := _adapter(source, revision):
        source, revision = adapter["base_model_name_or_path"], adapter.get("revision")
    return loader.from_pretrained(source, revision=revision, **options)


def fetch_tokenizer(name: str | Path, kind: Kind, commit: str | None = None) -> tuple[Any, Any]:
    """A model's configuration and tokenizer, by its name on the hub or its folder. No weights are downloaded."""
    transformers = library()
    with fetching(name) as source:
        config = _load(transformers.AutoConfig, source, commit, trust_remote_code=False)
        head = [size for key, size in _adapter(source, commit).get("shapes", {}).items() if _HEAD_WEIGHT.match(key)]
        if head:
            config.num_labels = head[-1][0]
        has_head = bool(head or _HEADS.search(str(config.architectures)))
        if has_head and kind in ("causal", "gpt2"):
            raise _no_writer(name)
        fills_blanks = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        continues = bool(_writing_head(config)) and not fills_blanks
        is_flan = config.model_type == "t5" and config.feed_forward_proj == "gated-gelu"
        if kind == "classifier":
            fits = has_head or not config.architectures
        else:
            kinds = {"encoder": not continues, "causal": continues, "gpt2": config.model_type == "gpt2", "t5": is_flan}
            fits = kinds[kind] and bool(config.is_encoder_decoder) == (kind == "t5")
        own = transformers.AutoTokenizer.from_pretrained  # an adapter may have been saved with or without one
        load = own if _find(source, "tokenizer_config.json", commit) else partial(_load, transformers.AutoTokenizer)
        tokenizer = load(source, revision=commit, trust_remote_code=False) if fits else None
    needed = {"encoder": ["pad_token", "sep_token"], "classifier": []}.get(kind, ["eos_token"])
    if tokenizer is None or any(getattr(tokenizer, token) is None for token in needed):
        raise DialogymError(f"{name} is not {_WANTED[kind]}.")
    if "eos_token" in needed:
        with suppress(OSError):  # not every model has this file, where `generate` finds its end tokens
            config.eos_token_id = _load(transformers.GenerationConfig, source, commit).eos_token_id
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DialogymError(f"The model {name} has no tokenizer files. Save its tokenizer into the same folder.")
    return config, tokenizer


def fetch(
    name: str | Path, kind: Kind, head: str = "", dtype: torch.dtype | str = torch.float32, revision: str = ""
) -> tuple[Any, Any]:
    """A model and its tokenizer. `head` is the rest of an `AutoModel…` class's name, and `revision` is `identify`'s."""
    is_folder = revision.startswith("sha256:") or Path(name).expanduser().is_dir()
    if revision and is_folder and identify(name) != revision:
        raise DialogymError(
            f"The model in {name} has changed since this run began: its weights, configuration, tokenizer or template "
            "differ. Put the original model back, or start a new run."
        )
    commit = revision if revision and not is_folder else None
    config, tokenizer = fetch_tokenizer(name, kind, commit)
    loader = getattr(library(), f"AutoModel{head or ('' if kind == 'encoder' else _writing_head(config))}")
    with fetching(name) as source:
        options = {"trust_remote_code": False, "use_safetensors": True, "dtype": dtype, "output_loading_info": True}
        model, loading = _load(loader, source, commit, **options, **{"config": config} if kind == "classifier" else {})
        adapter = _adapter(source, commit)
        missing = sorted(set(loading["missing_keys"]) - set(adapter.get("shapes", ())))
        if kind == "encoder":  # its pooler is never read, and a head that is put on it is trained
            missing = [key for key in missing if not (head or "pooler." in key)]
        if kind in ("causal", "gpt2") and any(map(_HEAD_WEIGHT.match, loading["unexpected_keys"])):
            raise _no_writer(name)
        if missing:
            raise DialogymError(
                f"The model {name} has no weights for {missing[0]}, which would be random. Give a whole "
                f"{type(model).__name__}, as `save_pretrained` writes it."
            )
        if adapter:
            peft = import_extra("peft", "transformers")
            model = peft.PeftModel.from_pretrained(model, source, revision=commit).merge_and_unload().requires_grad_()
    if kind not in ("encoder", "classifier"):
        model.config.eos_token_id = getattr(config, "eos_token_id", None)
    return model.eval(), tokenizer


def _writing_head(config: Any) -> str:
    """Some chat models, such as Mistral 3, are listed only among those that also read images."""
    if type(config) in library().MODEL_FOR_CAUSAL_LM_MAPPING:
        return "ForCausalLM"
    return "ForImageTextToText" if type(config) in library().MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else ""


def _no_writer(name: str | Path) -> DialogymError:
    return DialogymError(
        f"{name} is a classifier or reward model, and cannot write text. Give a chat model here. "
        f'To score replies with it, use the reward classifier(model="{name}").'
    )


@contextmanager
def fetching(name: str | Path) -> Iterator[str]:
    try:
        yield str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
    except DialogymError:
        raise
    except Exception as error:  # the hub, the tokenizers and safetensors each have kinds of their own
        raise DialogymError(
            f"Cannot download or open the model {name}: {str(error).strip().partition(chr(10))[0].rstrip('.')}. "
            "Check the name and the connection, or give a folder that holds the model."
        ) from error


def save_shell(model: Any, tokenizer: Any, folder: Path) -> None:
    """All but the weights, which are saved with the network that the model is part of."""
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def open_shell(folder: Path, head: str = "") -> tuple[Any, Any]:
    """The model of `save_shell`, with random weights, and its tokenizer."""
    transformers = library()
    if not (folder / "config.json").is_file():
        raise DialogymError(f"The model in {folder.parent} is damaged: it has no {folder.name}/config.json.")
    with fetching(folder), torch.random.fork_rng([]):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = getattr(transformers, f"AutoModel{head}").from_config(config, trust_remote_code=False)
        return model, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def context_length(config: Any) -> int:
    """Less the two places that some encoders reserve. XLNet, which has no limit, gives -1."""
    stated = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return (stated if stated > 0 else 2048) - 2


def packable_length(config: Any) -> float:
    """The longest sequence that may be packed, since a mask of ours would switch windowed attention off."""
    text = config.get_text_config()
    if "local" in getattr(text, "attention_layers", ()):  # GPT-Neo's window goes by columns, and not by positions
        return 0
    return min(getattr(text, name, None) or math.inf for name in ("sliding_window", "attention_chunk_size"))


def cache_argument(model: Any) -> str:
    """transformers is renaming it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
