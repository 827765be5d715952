"""Download a language model, unless it is cached. It runs on the login node, so it imports no torch."""

import argparse
import importlib.util
from pathlib import Path

DEFAULT = "distilbert/distilgpt2"
FILES = ["config.json", "generation_config.json", "*.safetensors*", "tokenizer*", "vocab.json", "merges.txt"]


def fetch(name: str) -> str:
    """Return the folder of a model on the Hugging Face Hub. A local folder is returned as it is."""
    if Path(name).is_dir():
        return name
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        # The cache comes first, as compute nodes may have no internet.
        weights = (try_to_load_from_cache(name, f"model.safetensors{end}") for end in ("", ".index.json"))
        is_cached = any(isinstance(path, str) for path in weights)
        return str(snapshot_download(name, allow_patterns=FILES, local_files_only=is_cached))
    except Exception as error:  # the client's errors share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise SystemExit(f"{name} must be a model's folder, or a Hub model with safetensors: {reason}") from None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT)
    if missing := [name for name in ("accelerate", "peft", "transformers") if not importlib.util.find_spec(name)]:
        raise SystemExit(f"This example needs: pip install {' '.join(missing)}")
    print(f"Pretrained model: {fetch(parser.parse_args().model)}")
