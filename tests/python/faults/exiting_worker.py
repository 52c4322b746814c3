"""A program that joins as w1 and ends without shutdown() while it is at work."""

import sys
import threading
import time

import torch

from gradwire import rpc

at_work = threading.Barrier(5)


def sleep():
    at_work.wait()
    time.sleep(1000)


def doze():
    at_work.wait()
    while True:
        time.sleep(0.001)


def compute():
    at_work.wait()
    while True:
        torch.ones(100, 100) @ torch.ones(100, 100)


def compute_in_backward(tensor):
    result = tensor * 2
    result.register_hook(lambda _: compute())
    return result


if __name__ == "__main__":
    rpc.init_rpc("w1", rank=1, world_size=2)
    kept = rpc.remote("w0", torch.ones, (1 << 18,))
    tensor = kept.to_here()
    at_work.wait()
    sys.exit(7)
