"""The code around a Hugging Face model runs unchanged when the model is split."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from split_models import assert_same
from tiny_transformers import WORDS, batch_for, tiny_model
from transformers import Trainer, TrainingArguments

import gradwire
from jobs import job

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def llama():
    return tiny_model("causal", "llama", num_hidden_layers=4, tie_word_embeddings=True)


@pytest.fixture(scope="module", autouse=True)
def llama_imported():
    llama()


@pytest.mark.parametrize(("task", "kind"), [("causal", "llama"), ("seq2seq", "t5")])
@job(workers=3)
def test_generation(task, kind):
    def scenario(model):
        batch = batch_for(task, model.eval())
        del batch["labels"]
        choices = [{}, {"num_beams": 3}, {"do_sample": True, "top_p": 0.9}, {"use_cache": False}]
        choices.append({"cache_implementation": "static"})
        common = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
        outputs = [model.generate(**batch, **common, **each) for each in choices]
        return [(each.sequences, each.scores) for each in outputs]

    assert_same(lambda: tiny_model(task, kind), scenario)


@job(workers=3)
def test_hidden_states_auxiliary_losses_and_checkpoints():
    def scenario(model):
        model.gradient_checkpointing_enable()
        model.set_attn_implementation("eager")
        wanted = ("output_hidden_states", "output_attentions", "output_router_logits")
        output = model(**batch_for("causal", model), **dict.fromkeys(wanted, True))
        output.loss.backward()
        assert len(output.hidden_states) == 3
        return output.hidden_states, output.attentions, output.aux_loss

    assert_same(lambda: tiny_model("causal", "mixtral", attention_dropout=0.1), scenario)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1))


@pytest.mark.parametrize("before_the_split", [True, False])
@job(workers=3)
def test_lora(before_the_split, tmp_path):
    def scenario(model):
        model = model if before_the_split else with_lora(model)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(**batch_for("causal", model)).loss.backward()
            optimizer.step()
        model.save_pretrained(tmp_path)
        saved = safetensors.torch.load((tmp_path / "adapter_model.safetensors").read_bytes())
        assert len(saved) == 16
        return saved, model.merge_and_unload().state_dict()

    assert_same(lambda: with_lora(llama()) if before_the_split else llama(), scenario)


@job(workers=3)
def test_trainer_and_save_pretrained(tmp_path):
    def scenario(model):
        model.resize_token_embeddings(WORDS + 1, mean_resizing=False)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(WORDS, (8, 6))]
        folder = tmp_path / str(gradwire.owner(model.model.norm.weight))
        arguments = TrainingArguments(
            folder, per_device_train_batch_size=2, max_steps=3, save_steps=2, use_cpu=True
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        loss = trainer.train().training_loss
        predictions = trainer.predict(data).predictions
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
        model.save_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        return loss, torch.from_numpy(predictions), loaded.state_dict()

    assert_same(llama, scenario)


@job(workers=3)
def test_a_pipeline_generates_and_learns_as_the_loop_does():
    outcomes = []
    for run in (map, gradwire.pipeline):
        torch.manual_seed(0)
        model = llama() if run is map else gradwire.split(llama(), ["w1", "w2"])
        prompts = [torch.randint(3, WORDS, (1, 2 + each)) for each in range(5)]

        def generate(prompt, model=model):
            return model.generate(prompt, max_new_tokens=4, pad_token_id=0).tolist()

        def learn(tokens, model=model):
            (loss := model(tokens, labels=tokens).loss).backward()
            return loss.item()

        model.eval()
        results = [*run(generate, prompts), *run(learn, prompts)]
        outcomes.append([results, [each.grad.tolist() for each in model.parameters()]])
    assert outcomes[1] == outcomes[0]
