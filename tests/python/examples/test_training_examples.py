"""Each example in examples/training trains as the same model does in one process."""

import contextlib
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import experts
import gradwire
import rnn
import sharded_embedding
from corpus import passages, read_text
from gradwire import rpc
from gradwire.nn import RemoteModule
from jobs import free_port, job, run_processes
from placements import assert_same_optimizer_state, exactly

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def run_main(example, workers, *arguments, **constants):
    """As torchrun would, but in forked processes."""
    port = free_port()

    def body(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(workers))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.argv = [example.__file__, *map(str, arguments)]
        vars(example).update(constants)
        example.main()

    run_processes(workers, body)


def test_the_rnn_resumes_in_new_processes_with_the_bits_of_one_process(tmp_path):
    start, straight, resumed = (tmp_path / name for name in ("start", "straight", "resumed"))
    run_main(rnn, 2, "--checkpoint", start, "--until", 0, STEPS=10)
    run_main(rnn, 2, "--checkpoint", straight, "--until", 6, STEPS=10)
    for until in (3, 6):
        run_main(rnn, 2, "--checkpoint", resumed, "--until", until, STEPS=10)

    def in_one_process(rank):
        model = rnn.LanguageModel(nn.Embedding(256, rnn.WIDTH), nn.Linear(rnn.WIDTH, 256))
        model.decoder.weight = model.embedding.weight
        model.load_state_dict(torch.load(start)["model"])
        torch.set_rng_state(torch.load(start)["random"])
        weights = [p for p in model.parameters() if p.dim() == 2]
        biases = [p for p in model.parameters() if p.dim() == 1]
        optimizer = torch.optim.AdamW(
            [{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0}]
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10)
        text, norms = torch.tensor(list(read_text(None).encode())), []
        for _ in range(6):
            optimizer.zero_grad()
            for _ in range(2):
                (model(passages(text, rnn.BATCH, rnn.LENGTH)) / 2).backward()
            norms.append(nn.utils.clip_grad_norm_(weights + biases, rnn.MAX_NORM))
            optimizer.step()
            schedule.step()
        assert max(norms) > rnn.MAX_NORM
        for saved in map(torch.load, (straight, resumed)):
            exactly(saved["model"], model.state_dict())
            assert_same_optimizer_state(saved["optimizer"], optimizer.state_dict())

    run_processes(1, in_one_process)


def test_fine_tuning_gives_the_weights_and_the_text_of_one_process(tmp_path, capfd):
    # Importing transformers is slow.
    import transformers

    import finetune

    torch.manual_seed(0)
    sizes = {"n_layer": 4, "n_embd": 16, "n_head": 2, "n_positions": 64, "vocab_size": 384}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("the numbers of one process, or a clear error. " * 5)

    def fine_tune(folder, *more):
        torch.manual_seed(len(more))
        paths = {"model": "model", "text": "text", "save": folder}
        words = [f"--{option}={tmp_path / name}" for option, name in paths.items()]
        finetune.main([*words, "--length=16", *more])

    def in_one_process(_):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        transformers.AutoModelForCausalLM.from_config = lambda *_, **__: loaded
        gradwire.split = lambda model, workers, checkpoint: model
        gradwire.spawn, gradwire.pipeline = contextlib.nullcontext, map
        fine_tune("whole", "--steps=4")

    def in_two_runs(_):
        fine_tune("half", "--steps=2")
        capfd.readouterr()
        fine_tune("split", "--steps=2", f"--resume={tmp_path / 'half'}", "--snapshots=1")

    run_processes(1, in_one_process)
    expected = capfd.readouterr().out.partition("the numb")[2]
    run_processes(1, in_two_runs)
    table, _, text = capfd.readouterr().out.partition("the numb")
    assert "worker1" in table and text == expected != ""
    whole, split, start = (
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / name).state_dict()
        for name in ("whole", "split", "model")
    )
    exactly(split, whole)
    assert not torch.equal(split["lm_head.weight"], start["lm_head.weight"])


@job(workers=5)
def test_the_mixture_leaves_idle_experts_alone_as_one_process_does():
    torch.manual_seed(0)
    split = experts.Mixture(["w1", "w2", "w3", "w4"])
    whole = nn.ModuleDict(
        {
            "router": nn.Linear(experts.WIDTH, 4),
            "experts": nn.ModuleList(experts.expert() for _ in range(4)),
        }
    )
    split.load_state_dict(whole.state_dict())
    split.double()
    whole.double()
    batches = [(rows.double(), targets.double()) for rows, targets in experts.make_batches(20)]
    optimizer, expected, used = torch.optim.AdamW(whole.parameters(), lr=0.01), [], []
    for rows, targets in batches:
        optimizer.zero_grad()
        weights, choices = whole.router(rows).softmax(-1).max(-1)
        outputs = torch.stack([whole.experts[i](row) for i, row in zip(choices, rows, strict=True)])
        (loss := nn.functional.mse_loss(outputs * weights[:, None], targets)).backward()
        optimizer.step()
        expected.append(loss.item())
        used.append(set(choices.tolist()))

    assert set.union(*used) == {0, 1, 2, 3} and max(map(len, used)) < 4
    assert list(experts.train(split, batches)) == pytest.approx(expected, rel=1e-9)
    torch.testing.assert_close(split.state_dict(), whole.state_dict())


def train_replica(rank, store, table, state, batches):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = sharded_embedding.make_model(table)
    model[2].load_state_dict(state)
    halves = [[each.chunk(2)[rank] for each in batch] for batch in batches]
    losses = list(sharded_embedding.train(model, halves))
    dist.destroy_process_group()
    return torch.tensor(losses), model[2].state_dict()


@job(workers=4)
def test_ddp_trainers_with_a_sharded_table_match_one_process_on_the_whole_batch(tmp_path):
    torch.manual_seed(0)
    example = sharded_embedding
    whole = example.make_model(nn.Embedding(example.ITEMS, example.WIDTH))
    table = example.ShardedEmbedding(["w2", "w3"])
    assert all(isinstance(shard, RemoteModule) for shard in table.shards)
    table.load_state_dict({f"shards.{i}.weight": whole[0].weight[i::2] for i in range(2)})
    batches = list(example.make_batches(8))
    arguments = (tmp_path / "store", table, whole[2].state_dict(), batches)
    runs = [rpc.rpc_async(rank, train_replica, (rank, *arguments)) for rank in range(2)]

    groups = [
        {"params": whole[0].weight, "lr": example.TABLE_LR},
        {"params": whole[2].parameters()},
    ]
    optimizer, expected = torch.optim.SGD(groups, lr=example.DENSE_LR), []
    for baskets, prices in batches:
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(whole(baskets), prices)).backward()
        optimizer.step()
        expected.append(loss.item())

    losses, states = zip(*(run.wait() for run in runs), strict=True)
    torch.testing.assert_close(sum(losses) / 2, torch.tensor(expected))
    torch.testing.assert_close(list(states), [whole[2].state_dict()] * 2)
    shards = list(table.state_dict().values())
    torch.testing.assert_close(shards, [whole[0].weight[i::2] for i in range(2)])


@pytest.mark.parametrize(("example", "workers"), [(experts, 5), (sharded_embedding, 4)])
def test_the_script_runs_and_lowers_the_loss(example, workers, capfd):
    run_main(example, workers, STEPS=100)
    losses = [float(word) for word in capfd.readouterr().out.partition("loss:")[2].split()]
    assert sum(losses[5:]) < sum(losses[:5])
