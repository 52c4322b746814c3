"""Each fragment of Python runs in a setting, and does what its page says."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import signal

import pytest
import torch
from fragments import Program, launch
from pages import SAMPLES, samples
from torch import nn

import devices
import gradwire
from fresh_python import python
from gradwire import autograd, rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from jobs import eventually
from latches import Latch
from ucx_jobs import is_built_with_ucx

# A C++ worker takes part, so test_manual_cpp.py runs it.
MIXED = "mixed.md#python-and-c-in-one-job python 1"
SETTINGS = {}

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def setting_of(name):
    return lambda function: SETTINGS.setdefault(name, function)


@pytest.mark.parametrize(
    "sample",
    [sample for sample in samples("python", "pycon", "text") if sample.name != MIXED],
    ids=lambda sample: sample.name,
)
def test_the_fragment_runs(sample, tmp_path, monkeypatch):
    assert sample.name in SETTINGS, "nothing runs this sample: give it a setting below"
    monkeypatch.chdir(tmp_path)
    SETTINGS[sample.name](sample)


def test_each_setting_has_a_fragment():
    assert {MIXED, *SETTINGS} == {sample.name for sample in samples("python", "pycon", "text")}


def worker(name, work=lambda: None, before=lambda: None):
    def body():
        before()
        rpc.init_rpc(name)
        work()
        rpc.shutdown()

    return body


def with_server(work):
    launch(worker("trainer", work), worker("server"))


@setting_of("python.md#python-api python 1")
def imports(sample):
    def check():
        assert Program().run(sample).rpc is rpc

    launch(check)


def small_model(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))


def trained_weights(model):
    model(torch.ones(4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return [each.tolist() for each in model.parameters()]


@setting_of("README.md#gradwire python 1")
def split_in_three_lines(sample):
    def check():
        seen = []

        def train(model):
            seen.append({gradwire.owner(each) for each in model.parameters()})
            seen.append(trained_weights(model))

        Program().run(sample, model=small_model(3), train=train)
        assert seen == [{"worker0", "worker1", "worker2"}, trained_weights(small_model(3))]

    launch(check)


@setting_of("splitting.md#placement python 1")
def split_by_a_mapping(sample):
    def work():
        decoder = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
        model = nn.ModuleDict({"encoder": nn.Linear(2, 2), "decoder": decoder})
        Program().run(sample, model=model)
        expected = {"encoder": "worker0", "decoder.body": "worker1", "decoder.head": None}
        assert gradwire.placement(model).modules == expected

    launch(worker("driver", work), worker("worker0"), worker("worker1"))


@setting_of("clusters.md#workers-for-a-split-model python 1")
def cluster_under_a_launcher(sample):
    def body():
        seen = []
        with contextlib.suppress(SystemExit):
            Program().run(
                sample, model=small_model(2), train=lambda it: seen.append(trained_weights(it))
            )
            assert seen == [trained_weights(small_model(2))]
        assert ("RANK" in os.environ) == (not seen)

    launch(body, body, body)


OWNERS = ["worker0", "worker1"]


def with_owners(work):
    launch(worker("driver", work), *map(worker, OWNERS))


def training(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


@setting_of("pipelining.md#pipelining python 1")
@setting_of("pipelining.md#balance python 1")
def micro_batches(sample):
    def work():
        first, items = SAMPLES["pipelining.md#pipelining python 1"], torch.rand(5, 2, 4)
        whole, model = small_model(2), gradwire.split(small_model(2), OWNERS)
        program = Program().run(first, **training(model), micro_batches=items)
        assert program.losses == [whole(each).square().mean().item() for each in items]
        if sample != first:
            assert list(program.run(sample, workers=OWNERS).busy) == OWNERS

    with_owners(work)


@setting_of("checkpoints.md#load-a-model-that-no-machine-can-hold python 1")
def from_a_checkpoint(sample):
    def work():
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 16}
        whole = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **sizes))
        whole.save_pretrained("tiny")
        classes = {each.__name__: each for each in (AutoConfig, AutoModelForCausalLM)}
        program = Program().run(sample, name="tiny", workers=OWNERS, **classes)
        assert torch.equal(program.model.lm_head.weight, whole.lm_head.weight)

    with_owners(work)


@setting_of("checkpoints.md#save-and-resume python 1")
def save_and_load(sample):
    def work():
        model = gradwire.split(small_model(2), OWNERS)
        trained = trained_weights(model)
        Program().run(sample, **training(model))
        gradwire.load("checkpoint", whole := small_model(2))
        assert [each.tolist() for each in whole.parameters()] == trained

    with_owners(work)


@setting_of("checkpoints.md#outlive-a-lost-worker python 1")
def recovering_loop(sample):
    def work():
        whole, model = small_model(2), gradwire.split(small_model(2), OWNERS)
        setting = {"batches": range(2), "step": lambda _: trained_weights(model)}
        program = Program().run(sample, **training(model), **setting)
        assert program.loss == [trained_weights(whole) for _ in range(2)][-1]

    with_owners(work)


@setting_of("python.md#calls python 1")
def three_calls(sample):
    def work():
        program = Program().run(sample, x=torch.ones(2))
        assert program.y.tolist() == program.future.wait().tolist() == [2, 2]
        assert program.rref.owner_name() == "server"
        assert program.rref.to_here().weight.shape == (2, 4)

    with_server(work)


@setting_of("python.md#calls python 2")
def later_answers(sample):
    def load():
        return Program().run(sample, fetch=str.upper)

    def work():
        import program

        for function in (program.lookup, program.relay):
            assert rpc.rpc_sync("store", function, ("key",)) == "KEY"

    launch(worker("client", work, load), worker("store", before=load))


@setting_of("python.md#autograd python 1")
def step_in_a_context(sample):
    def work():
        layer = RemoteModule("server", nn.Linear, (1, 1))
        before = layer.state_dict()["bias"]
        Program().run(
            sample, model=layer, batch=torch.ones(1), parameter_rrefs=parameter_rrefs(layer)
        )
        assert (before - layer.state_dict()["bias"]).item() == pytest.approx(1e-3, rel=0.01)

    with_server(work)


@setting_of("training.md#training-with-remotemodule python 1")
def training_loop(sample):
    def work():
        batches = [(torch.arange(10), torch.arange(10))] * 3
        Program().run(sample, batches=batches)
        saved = torch.load("checkpoint.pt")
        model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 10))
        model.load_state_dict(saved["model"])
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.load_state_dict(saved["optimizer"])
        assert [optimizer.state[each]["step"] for each in model.parameters()] == [3, 3, 3]

    with_server(work)


def link_kinds():
    rpc.rpc_sync(1, int)
    return [link.kind for link in gradwire.status().workers[0].links]


@setting_of("options.md#a-workers-options python 1")
def options(sample):
    def trainer():
        Program().run(sample)
        assert link_kinds() == ["tls"]
        rpc.shutdown()

    launch(trainer, worker("server"))


@setting_of("ucx.md#ucx python 1")
def ucx(sample):
    if not is_built_with_ucx():
        pytest.skip("gradwire was built without UCX")

    def body():
        Program().run(sample, name="worker{rank}")
        if rpc.get_worker_info().id == 0:
            eventually(lambda: link_kinds() == ["shm+ucx"], link_kinds)
        rpc.shutdown()

    launch(body, body)


@setting_of("clusters.md#workers-with-code-of-their-own python 1")
def one_program_for_all_ranks(sample):
    def body():
        trained = []
        Program().run(sample, train=lambda: trained.append(rpc.get_worker_info("worker1").id))
        assert trained == ([1] if os.environ["RANK"] == "0" else [])

    launch(body, body)


@setting_of("devices.md#device-maps python 1")
def device_map(sample):
    text = sample.text.replace("cuda:0", devices.FIRST).replace("cuda:1", devices.SECOND)

    def trainer():
        devices.start()
        program = Program().run(dataclasses.replace(sample, text=text))
        assert (str(program.y.device), program.y.cpu().tolist()) == (devices.FIRST, [1] * 4)
        assert rpc.rpc_sync("server", lambda x: str(x.device), (program.x,)) == devices.SECOND
        rpc.shutdown()

    launch(trainer, worker("server", before=devices.start))


@setting_of("migration.md#with-two-lines python 1")
def install(sample):
    check = "import torch.distributed.rpc as old; print(old.remote is gradwire.rpc.remote)"
    assert python("-c", sample.text + check)[0] == "True\n"


@setting_of("observing.md#traces python 1")
def trace(sample):
    def work():
        Program().run(sample, train_one_step=lambda: rpc.rpc_sync("server", int))
        with open("job.json") as file:
            names = {event.get("name") for event in json.load(file)["traceEvents"]}
        assert {"send builtins:int", "builtins:int", "call builtins:int"} <= names

    with_server(work)


def without_measures(table):
    """Sizes and times differ between runs, and with them the columns' widths."""
    return re.sub(r"[\d.]+ (B|KiB|MiB|m?s)\b", "measure", table).split()


@setting_of("observing.md#status pycon 1")
def status(sample):
    command, *shown, rest = sample.text.splitlines()
    assert rest == "..."

    entered, latch = Latch(), Latch()

    def forward(batch):
        rpc.rpc_sync("table", "Table.look_up")

    def look_up():
        entered.open()
        latch.wait()

    def load():
        forward.__module__, forward.__qualname__ = "model", "forward"
        Program("model", forward=forward)
        rpc.define("Table.look_up", look_up)

    def work():
        printed = []
        value = rpc.remote("stage", int)
        value.to_here()
        with autograd.context():
            call = rpc.rpc_async("stage", forward, (torch.ones(2**20),))
            entered.wait()
            eval(command.removeprefix(">>> "), {"gradwire": gradwire, "print": printed.append})
            latch.open()
            call.wait()
        expected = without_measures("\n".join(shown))
        assert without_measures(str(printed[0]))[: len(expected)] == expected

    launch(
        worker("trainer", work, load), worker("stage", before=load), worker("table", before=load)
    )


@setting_of("observing.md#status python 1")
def status_on_a_signal(sample):
    def work():
        printed = []
        Program().run(sample, print=printed.append)
        signal.raise_signal(signal.SIGUSR1)
        assert [each.name for each in printed[0].workers] == ["trainer", "server"]

    with_server(work)


@setting_of("observing.md#logging text 1")
def unread_failure(sample):
    def save():
        raise OSError("the disk is full")

    def load():
        save.__module__, save.__qualname__ = "train", "save"
        Program("train", save=save)

    def work():
        logged = []
        logging.getLogger("gradwire").addFilter(logged.append)
        rpc.rpc_async("server", save)
        eventually(lambda: logged)
        assert logged[0].getMessage().startswith(sample.text.removesuffix("...\n"))

    launch(worker("trainer", work, load), worker("server", before=load))
