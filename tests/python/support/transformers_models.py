"""Tiny Hugging Face models, built from configs, without dropout."""

from transformers import (
    BertConfig,
    BertForMaskedLM,
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    GptOssConfig,
    GptOssForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

from support.models import VOCABULARY_SIZE

_TOKENS = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    **_TOKENS,
}


def create_gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, **_TOKENS))


def create_llama():
    return LlamaForCausalLM(LlamaConfig(**_SIZES, tie_word_embeddings=True))


def create_untied_llama():
    return LlamaForCausalLM(LlamaConfig(**_SIZES, tie_word_embeddings=False))


def create_t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = T5Config(**sizes, **_TOKENS, dropout_rate=0.0, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config)


def create_bert():
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertForMaskedLM(BertConfig(**_SIZES, **dropout))


def create_mixtral():
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    return MixtralForCausalLM(MixtralConfig(**_SIZES, **routing, num_key_value_heads=1))


def create_qwen3_moe():
    routing = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**_SIZES, **routing, num_key_value_heads=1))


def create_gpt_oss():
    routing = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return GptOssForCausalLM(GptOssConfig(**_SIZES, **routing, num_key_value_heads=1, head_dim=8))


def create_deepseek_v3():
    config = DeepseekV3Config(
        **_SIZES,
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
        **{"moe_intermediate_size": 16, "first_k_dense_replace": 1, "num_key_value_heads": 2},
        **{"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
    )
    return DeepseekV3ForCausalLM(config)


MODEL_FACTORIES = {
    "gpt2": create_gpt2,
    "llama": create_llama,
    "t5": create_t5,
    "bert": create_bert,
    "mixtral": create_mixtral,
}
