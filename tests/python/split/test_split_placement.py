"""What `split` puts where, and what it refuses."""

import gc
import json

import pytest
import torch
from split_models import OWNERS, Block, assert_same, backward_once, blocks
from torch import nn

import gradwire
from gradwire import _worker, rpc
from gradwire._split import resources
from jobs import job

THREE = ["w1", "w2", "w3"]


class Language(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embedding = nn.Embedding(words, 8)
        self.blocks = blocks(6)
        self.head = nn.Linear(8, words)
        self.head.weight = self.embedding.weight


@job(workers=4)
def test_blocks_stay_whole_and_in_order_and_memory_is_balanced():
    placement = gradwire.placement(gradwire.split(blocks(6), THREE))
    assert placement.modules == {str(i): THREE[i // 2] for i in range(6)}
    assert placement.worker_bytes == dict.fromkeys(THREE, 2 * 88 * 4)
    assert str(placement).splitlines()[:2] == ["Module  Worker  Size", "0       w1      352B"]


@job(workers=4)
def test_ties_are_kept_and_counted_once():
    model = gradwire.split(Language(words=1000), THREE)
    assert model.head.weight is model.embedding.weight
    blocks_at = {f"blocks.{i}": THREE[1 + i // 3] for i in range(6)}
    assert gradwire.placement(model).modules == {"embedding": "w1", **blocks_at, "head": "w1"}
    assert gradwire.placement(model).worker_bytes["w1"] == 9000 * 4


@job(workers=4)
def test_every_worker_is_used_if_there_are_enough_parts():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(100, 100))
    assert list(gradwire.placement(gradwire.split(model, THREE)).modules.values()) == THREE
    assert gradwire.placement(gradwire.split(nn.Linear(1, 1), THREE)).modules == {"": "w1"}
    assert gradwire.placement(gradwire.split(nn.ReLU(), THREE)).modules == {}


@job(workers=3)
def test_a_stage_of_blocks_is_cut_if_it_is_too_large():
    model = gradwire.split(nn.Sequential(blocks(2), blocks(6)), OWNERS)
    assert set(gradwire.placement(model).worker_bytes.values()) == {4 * 88 * 4}


@job(workers=3)
def test_a_mapping_goes_by_the_longest_name_and_a_model_can_move_again():
    mapping = {"": 1, "1": rpc.get_worker_info("w2"), "1.norm": None, "2.linear.bias": "w2"}
    model = assert_same(lambda: blocks(3), backward_once, mapping)
    x = torch.randn(5, 8)
    before = model(x)
    assert gradwire.placement(model).modules == {
        **{"0": "w1", "1.norm": None, "1.linear": "w2"},
        **{"2.norm": "w1", "2.linear.weight": "w1", "2.linear.bias": "w2"},
    }
    assert gradwire.placement(gradwire.split(model, ["w2"])).modules == {"": "w2"}
    assert torch.equal(model(x), before)


@job(workers=3)
def test_views_of_one_storage_stay_views():
    class Viewing(Block):
        def __init__(self):
            super().__init__()
            self.norm.bias = nn.Parameter(self.linear.weight.data[1])
            self.transposed = self.linear.weight.data.T

    def scenario(model):
        model.linear.weight.data.add_(1)
        return backward_once(model), model.transposed

    assert_same(Viewing, scenario)


@job(workers=3)
def test_bad_input_is_refused_before_anything_moves():
    model = Language(words=10)
    for workers, error, text in [
        ("w1", TypeError, "a list of workers"),
        ([], ValueError, "at least one"),
        (["w1", 1], ValueError, "twice"),
        (["w1", "nobody"], RuntimeError, "nobody"),
        ({"blocks": "w1", "haed": "w1"}, ValueError, "did you mean 'head'"),
        ({"embedding": "w1", "head": "w2"}, ValueError, "'embedding.weight' and 'head.weight'"),
    ]:
        with pytest.raises(error, match=text):
            gradwire.split(model, workers)
    for last, text in [(nn.LazyLinear(1), "lazy"), (nn.Linear(1, 1, device="meta"), "meta")]:
        model.last = last
        with pytest.raises(ValueError, match=f"'last.weight'.*{text}"):
            gradwire.split(model, OWNERS)
    assert not any(map(gradwire.owner, model.parameters()))
    with pytest.raises(TypeError, match="Module"):
        gradwire.split(torch.ones(1), OWNERS)


@job(workers=3)
def test_a_trace_shows_the_modules_by_name(tmp_path):
    model = gradwire.split(blocks(2), OWNERS)
    with gradwire.trace(tmp_path / "trace.json"):
        model(torch.randn(5, 8)).sum().item()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["name"] for event in events if event.get("cat") == "module"}
    assert names >= {"0.norm", "0.linear", "1.norm", "1.linear"}


@job(workers=2)
def test_free_memory_is_read_after_dropped_tensors_are_freed():
    def offer_nothing_while_holding_a_storage():
        free = resources._free_host_memory
        resources._free_host_memory = lambda: (0, "") if held() else free()

    def held():
        return _worker.worker().counts()["remote_storages"]

    rpc.rpc_sync("w1", offer_nothing_while_holding_a_storage)
    for _ in range(5):
        assert gradwire.owner(gradwire.split(nn.Linear(4, 4), ["w1"]).weight) == "w1"
        gc.collect()
