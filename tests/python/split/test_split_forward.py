"""Any forward gives the numbers of one process."""

import pytest
import torch
from split_models import Block, assert_same, backward_once, blocks
from torch import nn
from torch.nn.utils import parametrizations, rnn

import gradwire
from jobs import job


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = blocks()

    def forward(self, x):
        seen = [x]
        for block in self.blocks:
            seen.append(block(seen[-1] + seen[len(seen) // 2]))
        return torch.cat(seen, -1)


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.experts = blocks()

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (rows := choice == index).any():
                result[rows] = expert(x[rows]) * weight[rows, None]
        return result


class Borrowing(Skipping):
    def forward(self, x):
        first, last = self.blocks[0].linear, self.blocks[-1].linear
        return self.blocks(x @ last.weight) @ (first.weight * last.weight).T + last.bias[2]


class Changing(Block):
    calls = 0

    def forward(self, x, notes):
        self.calls += 1
        self.last = super().forward(x.clone())
        notes.append(self.last.mean() * self.calls)
        x[:, :2].mul_(self.linear.bias[:2].detach())
        x += self.last
        x.tag = len(notes)


class WithChanges(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Changing() for _ in range(4))

    def forward(self, x):
        notes = []
        for block in [*self.blocks, *self.blocks]:
            block(x, notes)
        return x * x.tag + sum(notes) + self.blocks[0].last


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 8, 2, dropout=0.3), nn.GRU(8, 8)

    def forward(self, x):
        states = self.lstm(torch.stack([x, -x], 1))[0]
        return self.gru(rnn.pack_padded_sequence(states, [5, 3]))[0].data


def parametrized():
    return nn.Sequential(
        parametrizations.weight_norm(nn.Linear(8, 8)),
        parametrizations.spectral_norm(nn.Linear(8, 8)),
        parametrizations.orthogonal(nn.Linear(8, 8)),
    )


def convolutional():
    return nn.Sequential(
        *(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 3, padding=2), nn.BatchNorm2d(4)),
        *(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout2d(), nn.Conv2d(4, 4, 1)),
        nn.BatchNorm2d(4, momentum=None),
    ).to(memory_format=torch.channels_last)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 4)


@pytest.mark.parametrize(
    "make",
    [
        Skipping,
        Routing,
        Borrowing,
        WithChanges,
        Recurrent,
        parametrized,
        convolutional,
        transformer,
    ],
)
@job(workers=3)
def test_training_and_inference(make):
    def scenario(model):
        outputs = [backward_once(model), backward_once(model)]
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                outputs.append(model.eval()(torch.randn(5, 8)))
        return outputs

    assert_same(make, scenario)


@job(workers=3)
def test_the_fast_path_of_an_encoder_with_padding():
    @torch.no_grad()
    def scenario(model):
        padding = torch.arange(5) >= torch.tensor([[5], [3]])
        return model.eval()(torch.randn(2, 5, 8), src_key_padding_mask=padding)

    assert_same(transformer, scenario)


@job(workers=3)
def test_local_layers_before_between_and_after_and_several_forwards():
    def scenario(model):
        (model(torch.randn(5, 8)) * model(model(torch.randn(5, 8)))).sum().backward()
        torch.optim.Adam(model.parameters()).step()

    model = assert_same(lambda: blocks(5, dropout=0.5), scenario, {"1": "w1", "3": "w2"})
    owners = [gradwire.owner(block.linear.weight) for block in model]
    assert owners == [None, "w1", None, "w2", None]


@job(workers=3)
def test_generators_of_the_users_own():
    def scenario(model):
        generator = torch.Generator().manual_seed(3)
        scores = model(torch.randn(5, 8)).detach().softmax(-1)
        drawn = [torch.multinomial(scores, 2, generator=generator), torch.randn_like(scores)]
        return drawn, scores.normal_(generator=generator), generator.get_state()

    assert_same(blocks, scenario)


@job(workers=3)
def test_views_resizing_and_out_arguments():
    @torch.no_grad()
    def scenario(model):
        early, late = model[0](torch.randn(5, 8)), model(torch.randn(5, 8))
        results = [early + late]  # which leaves a replica that the next write must drop
        early.t()[1:3].zero_()
        late.unsqueeze_(0).transpose_(1, 2)[0, 0] = early[:, 0]
        results.append(early + late[0].T + (late[0].T + early))
        values, sums, here = early.new_empty(0), late.new_empty(0), torch.empty(0)
        torch.aminmax(early, dim=0, out=(values, sums))
        torch.add(early, 1, out=here)
        early.resize_(100)[40:] = 1
        late.set_(early)
        late[0] = 7
        spectrum = torch.fft.fft(values)
        return results, values, sums, here, early, spectrum.conj() @ spectrum, list(sums)

    assert_same(blocks, scenario)


@job(workers=3)
def test_the_default_dtype_goes_with_an_operator():
    def make():
        model = blocks()
        model[3].register_buffer("counts", torch.arange(8))
        return model

    def scenario(model):
        halves = [model[3].counts / 2]
        torch.set_default_dtype(torch.float64)
        halves.append(model[3].counts / 2)
        torch.set_default_dtype(torch.float32)
        return halves

    assert_same(make, scenario)


@torch.library.custom_op("gradwire_tests::through_numpy", mutates_args=["count"])
def through_numpy(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count.numpy()[:] += 1
    return torch.from_numpy(x.numpy() * 2)


@job(workers=3)
def test_a_custom_operator_gets_real_tensors():
    @torch.no_grad()
    def scenario(model):
        return through_numpy(model(torch.randn(5, 8)), model[0].linear.bias)

    assert_same(blocks, scenario)


@job(workers=3)
def test_a_compiled_model():
    assert_same(blocks, lambda model: backward_once(torch.compile(model, backend="eager")))


@job(workers=2)
def test_the_driver_may_be_an_owner_too():
    model = assert_same(lambda: blocks(dropout=0.5), backward_once, ["w0", "w1"])
    assert {gradwire.owner(each) for each in model.parameters()} == {"w0", "w1"}
