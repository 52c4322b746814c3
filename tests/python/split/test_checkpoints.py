"""`save`, `load`, and `split` with a checkpoint."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from split_models import OWNERS, blocks, local, train
from tiny_transformers import batch_for, tiny_model
from torch import nn

import gradwire
from gradwire import rpc
from gradwire._checkpoint import saving
from gradwire._split import shard_files
from jobs import job, run_processes
from placements import exactly

pytestmark = pytest.mark.usefixtures("optimizers_imported")

INDEX = "model.safetensors.index.json"
# Written by `save` from `training()` after two steps. It must load in every later release.
SAMPLE = Path(__file__).parent / "checkpoint_version_1"


def assert_equal(actual, expected):
    exactly(local(actual), local(expected))


def training(workers=None, seed=0, width=8):
    torch.manual_seed(seed)
    model = nn.Sequential(*blocks(2, width=width, dropout=0.5), nn.BatchNorm1d(width))
    model[1].norm.weight = model[0].norm.weight
    if workers:
        gradwire.split(model, workers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])


def go_on(model, optimizer, schedule, steps=2):
    losses = []
    for _ in range(steps):
        losses += train(model, optimizer, 1)
        schedule.step()
    return losses, local(model.state_dict())


def hide_files():
    """Makes this worker act as if it had a disk of its own."""
    os.access = lambda *_: False
    shard_files._open = lambda path: open("/missing")  # noqa: SIM115


@pytest.mark.parametrize("is_stale", [True, False])
@job(workers=2)
def test_a_worker_reads_its_copy_of_a_file_only_if_every_row_is_the_same(tmp_path, is_stale):
    def count_reads():
        read_rows, shard_files.reads = shard_files._read_rows, 0

        def counted(*arguments):
            shard_files.reads += 1
            return read_rows(*arguments)

        shard_files._read_rows = counted

    weight = torch.randn(1000, 64)
    for name, enter in (("w1", lambda to: rpc.rpc_sync("w1", os.chdir, (to,))), ("w0", os.chdir)):
        weight[500] += is_stale
        (tmp_path / name).mkdir()
        safetensors.torch.save_file({"weight": weight}, tmp_path / name / "model.safetensors")
        enter(tmp_path / name)
    rpc.rpc_sync("w1", count_reads)
    model = nn.Embedding(1000, 64, device="meta")
    assert_equal(gradwire.split(model, ["w1"], checkpoint="/proc/self/cwd").weight, weight)
    # One is for the hash.
    assert rpc.rpc_sync("w1", lambda: shard_files.reads) == (1 if is_stale else 2)


@job(workers=3)
def test_a_shard_that_the_driver_does_not_see_is_written_again(tmp_path):
    def write_to_an_overlay():
        safetensors.torch.save_file = shard_files.make_durable = lambda *_: None

    rpc.rpc_sync("w1", write_to_an_overlay)
    saved, loaded = training(OWNERS)[0], training(seed=1)[0]
    gradwire.save(tmp_path, saved)
    gradwire.load(tmp_path, loaded)
    assert_equal(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("saved_on", "loaded_on"), [(OWNERS, ["w2"]), (OWNERS, None), (None, OWNERS)]
)
@job(workers=3)
def test_training_resumes_on_any_workers(tmp_path, saved_on, loaded_on, shared):
    if not shared:
        for name in OWNERS:
            rpc.rpc_sync(name, hide_files)
    first = training(saved_on)
    go_on(*first)
    gradwire.save(tmp_path, *first, torch.default_generator)
    expected = go_on(*first)
    model, optimizer, schedule = training(loaded_on, seed=1)
    gradwire.load(tmp_path, model, optimizer, schedule, torch.default_generator)
    for parameter, state in optimizer.state.items():
        assert gradwire.owner(state["exp_avg"]) == gradwire.owner(parameter)
    assert_equal(go_on(model, optimizer, schedule), expected)


def test_the_stored_sample_loads():
    model, optimizer, schedule = training(seed=1)
    gradwire.load(SAMPLE, model, optimizer, schedule)
    expected = training()
    go_on(*expected)
    torch.testing.assert_close(model.state_dict(), expected[0].state_dict(), rtol=1e-3, atol=1e-3)
    assert [it["step"].item() for it in optimizer.state.values()] == [2] * len(expected[1].state)
    assert schedule.state_dict() == expected[2].state_dict()


@job(workers=3)
def test_owners_that_reach_the_folder_use_it_themselves(tmp_path):
    model = gradwire.split(blocks(width=512), OWNERS)

    def traffic():
        links = gradwire.status().workers[0].links
        return sum(each.bytes_sent + each.bytes_received for each in links)

    before = traffic()
    gradwire.save(tmp_path, model)
    gradwire.load(tmp_path, model)
    assert traffic() - before < model[0].linear.weight.nbytes / 4


def truncate(path):
    path.write_bytes(path.read_bytes()[:-3])


def swap_in_other(path):
    gradwire.save(other := path.parent / "other", *training(seed=2))
    shutil.copy(next(other.glob(f"*{path.suffix}")), path)


@pytest.mark.parametrize("damage", [Path.unlink, truncate, swap_in_other])
@pytest.mark.parametrize("pattern", ["model-*", "state-*.safetensors", "*.pt"])
def test_a_bad_file_is_named_and_nothing_changes(tmp_path, pattern, damage):
    go_on(*(first := training()))
    gradwire.save(tmp_path, *first)
    damage(path := next(tmp_path.glob(pattern)))
    model, optimizer, schedule = training(seed=1)
    before = local(model.state_dict())
    with pytest.raises((FileNotFoundError, ValueError), match=path.name):
        gradwire.load(tmp_path, model, optimizer, schedule)
    assert_equal(model.state_dict(), before)
    assert not optimizer.state


def test_what_does_not_match_is_named_and_nothing_changes(tmp_path):
    go_on(*(first := training()))
    gradwire.save(tmp_path, *first)
    model, optimizer, schedule = training(seed=1)
    before = local(model.state_dict())

    class MultiStepLR:
        state_dict = dict

        def load_state_dict(self, state):
            assert not state, "it refuses"

    for objects, words in [
        ((training(width=4)[0],), r"'0.norm.weight' has the shape \(4,\), but \(8,\) in the file"),
        ((model[:2],), "no place for '2.bias'"),
        ((nn.Sequential(*model, nn.Linear(1, 1)),), "lacks '3.bias', '3.weight'"),
        ((model, schedule), "holds Sequential, AdamW, MultiStepLR, but"),
        ((model, torch.optim.AdamW(model[0].parameters())), r"groups of \[4\] parameters"),
        ((model, optimizer, MultiStepLR()), "it refuses"),
    ]:
        with pytest.raises((ValueError, AssertionError), match=words):
            gradwire.load(tmp_path, *objects)
        assert_equal(model.state_dict(), before)
        assert not optimizer.state

    index = json.loads((tmp_path / INDEX).read_text())
    for change, words in [
        ({"gradwire": index["gradwire"] | {"version": 2}}, "format version 2"),
        ({"weight_map": {"a": "../b"}}, "outside its folder"),
        ({"weight_map": None}, "damaged"),
    ]:
        (tmp_path / INDEX).write_text(json.dumps(index | change))
        with pytest.raises(ValueError, match=words):
            gradwire.load(tmp_path, model)


def test_a_state_that_would_run_code_is_not_saved(tmp_path):
    model, _, schedule = training()
    schedule.callback = print
    with pytest.raises(TypeError, match="MultiStepLR: loading its state would run code"):
        gradwire.save(tmp_path, model, schedule)
    assert not list(tmp_path.iterdir())


def test_a_kill_at_any_step_leaves_a_whole_checkpoint(tmp_path):
    old, new = training(), training(seed=1)
    go_on(*new)
    (tmp_path / "notes.txt").write_text("mine")
    found = []

    def save_until(last):
        count = iter(range(1000))

        def dying(function):
            def call(*args, **kwargs):
                if next(count) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        os.replace, os.fsync, os.unlink = map(dying, (os.replace, os.fsync, os.unlink))
        gradwire.save(tmp_path, *new)
        os.kill(os.getpid(), signal.SIGKILL)

    for last in range(18):
        gradwire.save(tmp_path, *old)
        assert len(list(tmp_path.iterdir())) == 4
        run_processes(1, lambda _, last=last: save_until(last), killed=[0])
        gradwire.load(tmp_path, *(loaded := training(seed=2)))
        found.append(bool(loaded[1].state))
        assert_equal(loaded[0].state_dict(), (new if found[-1] else old)[0].state_dict())
    assert found == sorted(found) and not found[0] and found[-1]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@job(workers=3)
def test_a_full_disk_leaves_the_checkpoint_before(tmp_path):
    model = gradwire.split(blocks(width=128), OWNERS)
    gradwire.save(tmp_path, model)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    rpc.rpc_sync("w2", resource.setrlimit, (resource.RLIMIT_FSIZE, (9999, resource.RLIM_INFINITY)))
    with pytest.raises((OSError, RuntimeError), match=r"cannot write .*safetensors"):
        gradwire.save(tmp_path, model)
    rpc.rpc_sync("w2", resource.setrlimit, (resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def on_meta(folder, **options):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize(
    ("kind", "dtype", "shared"),
    [
        ("llama", torch.float32, True),
        ("gemma2", torch.bfloat16, False),
        ("gpt2", torch.float32, True),
    ],
)
@job(workers=3)
def test_a_meta_model_comes_out_as_from_pretrained_gives_it(tmp_path, kind, dtype, shared):
    if not shared:
        rpc.rpc_sync("w2", hide_files)
    source = tiny_model("causal", kind, tie_word_embeddings=True)
    source.save_pretrained(tmp_path, max_shard_size="20KB" if shared else "1GB")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    model = on_meta(tmp_path, dtype=dtype)
    weight = model.lm_head.weight
    gradwire.split(model, OWNERS, checkpoint=str(tmp_path))
    assert model.get_input_embeddings().weight is model.lm_head.weight is weight
    assert set(map(gradwire.owner, tensors_of(model).values())) == set(OWNERS)
    assert_equal(tensors_of(model), tensors_of(expected))
    batch = batch_for("causal", model)
    for each in (model, expected):
        each(**batch).loss.backward()
        torch.optim.SGD(each.parameters(), lr=1).step()

    saving._SHARD_BYTES = 20_000
    gradwire.save(tmp_path, model)
    assert not (tmp_path / "model.safetensors").exists()
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal(tensors_of(again), tensors_of(expected))


@job(workers=3)
def test_a_checkpoint_that_cannot_fill_the_model_is_refused(tmp_path):
    weights = blocks().state_dict()
    with torch.device("meta"):
        model, buffered, tied = blocks(), blocks(), blocks()
        buffered.register_buffer("table", torch.ones(3), persistent=False)
        tied[1].linear.weight = tied[0].linear.weight
    with pytest.raises(FileNotFoundError, match="neither model.safetensors"):
        gradwire.split(model, OWNERS, checkpoint=tmp_path)
    for target, changes, words in [
        (model, {"3.linear.bias": None}, "lacks '3.linear.bias'"),
        (model, {"3.linear.bias": torch.ones(2)}, r"has the shape \(8,\), but \(2,\)"),
        (buffered, {}, "no checkpoint has 'table'"),
        (tied, {}, "their values differ"),
    ]:
        kept = {name: each for name, each in (weights | changes).items() if each is not None}
        safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=words):
            gradwire.split(target, OWNERS, checkpoint=tmp_path)
        assert all(each.is_meta for each in target.parameters())
    gradwire.split(model, {"1": "w1"}, checkpoint=tmp_path)
    assert_equal(model.state_dict(), weights)
    with pytest.raises(MemoryError, match="worker 'w1' would get"):
        gradwire.split(nn.Linear(1 << 22, 1 << 22, device="meta"), ["w1"], checkpoint=tmp_path)


def test_an_optimizer_with_other_parameters_is_refused():
    model = training()[0]
    before = local(model.state_dict())
    optimizer = torch.optim.AdamW(list(model.parameters())[::-1])
    with pytest.raises(ValueError, match="has the parameter '2.bias' where.*has '0.norm.weight'"):
        gradwire.load(SAMPLE, model, optimizer)
    assert_equal(model.state_dict(), before)
