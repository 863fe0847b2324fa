"""Checkpoints of real shapes whose weight files are holes, and hardware that is not here. Enough for planning."""

import json
import socket

import torch

from anyreel.engine.hardware import Hardware, RankHardware
from benchmarks import checkpoint, other_checkpoints

GB = 10**9
_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def write_header(model, folder, stem, seed):
    header, end = {}, 0
    for name, weight in model.named_parameters():
        header[name] = {
            "dtype": _NAMES[weight.dtype],
            "shape": weight.shape,
            "data_offsets": [end, end + weight.nbytes],
        }
        end += weight.nbytes
    text = json.dumps(header).encode()
    with (folder / f"{stem}.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def build_hollow(monkeypatch, build, *arguments):
    drafted, tokenizer = checkpoint.drafted, checkpoint.t5_tokenizer
    for module in (checkpoint, other_checkpoints):
        monkeypatch.setattr(module, "write_weights", write_header)
        monkeypatch.setattr(module, "drafted", lambda folder, _: drafted(folder, []))
        monkeypatch.setattr(module, "t5_tokenizer", lambda _: tokenizer(0))
    build(*arguments)
    return arguments[0]


def machine(memory, host=None, ranks=1, used=0.3):
    """In GB for each rank. Without `host`, the device draws on the host's memory."""
    device, pool = int(memory * GB), int((host or memory) * GB)
    sizes = {"total": device, "available": device, "host_total": pool, "host_available": pool}
    names = {"host": socket.gethostname(), "device": "cpu", "platform": "cpu", "name": "The card"}
    return Hardware((RankHardware(**names, **sizes, host_used=int(used * GB), unified_memory=host is None),) * ranks)
