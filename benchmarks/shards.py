"""Measures each process's peak memory while a 2 GB model is loaded and saved over four workers."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import gradwire
from gradwire import rpc
from gradwire._split import shard_files
from memory import memory, reset_peak
from table import duration, print_table


def act_as_another_host() -> None:
    def missing(path: object) -> None:
        raise FileNotFoundError(path)

    os.access = lambda *_: False
    shard_files._open = missing


def on_meta() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=28, **sizes))  # type: ignore[no-untyped-call,arg-type,unused-ignore]


def measure(folder: Path, shared: bool) -> list[list[str]]:
    model, rows = on_meta(), []
    with gradwire.spawn(4, threads=1, devices=["cpu"] * 4) as workers:
        for name in () if shared else workers:
            rpc.rpc_sync(name, act_as_another_host)
        empty = {name: rpc.rpc_sync(name, reset_peak) for name in workers}
        actions: dict[str, Callable[[], object]] = {
            "`split` with a checkpoint": lambda: gradwire.split(model, workers, checkpoint=folder),
            "`save`": lambda: gradwire.save(folder / "saved", model),
            "`load`": lambda: gradwire.load(folder / "saved", model),
        }
        for title, action in actions.items():
            baseline, start = reset_peak(), time.perf_counter()
            action()
            seconds, driver = time.perf_counter() - start, (memory("VmHWM") - baseline) / 1e6
            shares = gradwire.placement(model).worker_bytes
            peaks = {name: rpc.rpc_sync(name, memory, ("VmHWM",)) - empty[name] for name in workers}
            worst = max(peaks[name] / shares[name] for name in workers)
            files = "Shared" if shared else "Driver's only"
            rows.append([title, files, duration(seconds), f"{driver:.0f} MB", f"{worst:.2f}×"])
            for name in workers:
                rpc.rpc_sync(name, reset_peak)
    return rows


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        weights = {key: torch.rand(each.shape) for key, each in on_meta().state_dict().items()}
        print(f"The model has {sum(each.nbytes for each in weights.values()) / 1e9:.2f} GB.")
        safetensors.torch.save_file(weights, Path(name, "model.safetensors"))
        del weights
        rows = measure(Path(name), shared=True) + measure(Path(name), shared=False)
    header = ["Work", "Files", "Time", "Driver's peak over its baseline", "Worker's over its share"]
    print_table(header, rows, text_columns=2)


if __name__ == "__main__":
    main()
