"""Tiny random models with a real byte-level tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, END_OF_TURN, AB = 0, 1, 2, 259
VOCAB = 272
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FOREIGN = {
    "gpt2": {},
    "gemma2": {"sliding_window": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "mistral": {"sliding_window": 8},
    "llama": {"attention_bias": True, "hidden_act": "gelu"},
    "phi": {"tie_word_embeddings": False},  # its head has a bias
    "granite": {"logits_scaling": 4.0},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
}
"""Models that need their own attention, or have something unusual in their head."""
_EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def make_tokenizer(template=TEMPLATE):
    """It starts text with a BOS, and has one merge: "ab"."""
    tokens = ["<s>", "</s>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<|end|>"],
        chat_template=template,
    )


def make_model(folder, family="llama", seed=0, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **{**sizes, **heads, **ids, "tie_word_embeddings": True, **_EXPERTS.get(family, {}), **changes}
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():  # zero biases and unit norms would hide a wrong mapping
        parameter.data.copy_(
            0.15 * torch.randn(parameter.shape, generator=generator)
            + ("norm" in name or (".ln_" in name and "weight" in name))
        )
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plain_logprobs(model, prompt, response, temperature=1.0):
    """The response's log-probs by transformers alone: one sequence, no cache, all logits."""
    logits = model(torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, -1)[torch.arange(len(response)), torch.tensor(response)]
