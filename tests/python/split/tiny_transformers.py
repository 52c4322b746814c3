"""Tiny random instances of Hugging Face's model types, and inputs for them."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM"),
    "masked": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "AutoModelForMaskedLM"),
    "seq2seq": (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        "AutoModelForSeq2SeqLM",
    ),
    "image": (
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        "AutoModelForImageClassification",
    ),
}
WORDS = 99
MOST_PARAMETERS = 30_000_000
# The settings to shrink, wherever a configuration has them.
SMALL = {
    WORDS: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim dff d_inner "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size hidden_dim",
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim",
    16: "head_dim d_kv d_head kv_channels v_head_dim kv_lora_rank q_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_attention_heads num_key_value_heads n_head n_heads "
    "num_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def shrink(config):
    for value, names in SMALL.items():
        for name in names.split():
            with contextlib.suppress(Exception):  # some are computed from others, or are lists
                if isinstance(getattr(config, name), int):
                    setattr(config, name, value)
    for name, value in TOKENS.items():
        with contextlib.suppress(Exception):
            setattr(config, name, value)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif name.endswith("layer_types") and value:
            setattr(config, name, [value[0], next((v for v in value if v != value[0]), value[0])])
    return config


def tiny_model(task, kind, **settings):
    """Raises if this way of shrinking does not suit the type."""
    config = transformers.AutoConfig.for_model(kind)
    if task != "image" or not hasattr(config, "depths"):
        shrink(config)
    config.update(settings)
    auto = getattr(transformers, TASKS[task][1])
    with torch.device("meta"):
        size = sum(each.numel() for each in auto.from_config(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    return auto.from_config(config).train()


def batch_for(task, model):
    if task == "image":
        config = getattr(model.config, "vision_config", model.config)
        size = getattr(config, "image_size", 64)
        size = (size, size) if isinstance(size, int) else size
        return {"pixel_values": torch.randn(2, 3, *size), "labels": torch.tensor([0, 1])}
    ids = torch.randint(3, WORDS, (2, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}
