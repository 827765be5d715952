import os

import pytest
import torch

from hpcjobs.training.checkpoints.plain_weights import export


def test_a_safetensors_file_is_one(tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    flat = torch.arange(12.0)
    tensors = {"embed": flat, "tied": flat, "view": flat[:6].view(2, 3).T, "half": flat.bfloat16()}
    torch.save({"state_dict": {**tensors, "_extra_state": {"version": 1}}}, tmp_path / "last.ckpt")
    outcome = export(tmp_path / "w.safetensors", [tmp_path / "last.ckpt"])
    loaded = load_file(tmp_path / "w.safetensors")
    assert loaded.keys() == tensors.keys() and all(torch.equal(loaded[name], tensors[name]) for name in tensors)
    assert outcome["left_out"] == ["_extra_state"]
    assert os.stat("w.safetensors").st_mode == os.stat("last.ckpt").st_mode
