"""What every attempt of a Trainer script would spend seconds on, done once for all that are forked."""

import contextlib
import gc
import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
for name in ("transformers.trainer", "transformers.models.bert.modeling_bert", "torch.utils.tensorboard", "deepspeed"):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
with contextlib.suppress(ImportError):  # transformers 5 compiles a thousand patterns at its first save
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
gc.freeze()
