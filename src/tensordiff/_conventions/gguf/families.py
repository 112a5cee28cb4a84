"""The names and transforms of each family of models."""

from __future__ import annotations

from .names import (
    DECODER,
    DRAFT,
    GATE_THEN_UP,
    INTERLEAVED,
    NORMS_AFTER,
    Step,
    as_they_are,
    cut,
    mixture,
    to,
    with_norms_plus_1,
)

MIXTURE = DECODER | mixture("mlp") | mixture("block_sparse_moe")
_NUMBERED_MLP = as_they_are(
    {
        "*.feed_forward.w1": "ffn_gate",
        "*.feed_forward.w2": "ffn_down",
        "*.feed_forward.w3": "ffn_up",
        "*.ffn_norm": "ffn_norm",
    }
)
# Meta's and Mistral's own checkpoints are interleaved already.
_OF_META = _NUMBERED_MLP | as_they_are(
    {
        "tok_embeddings": "token_embd",
        "output": "output",
        "*.attention_norm": "attn_norm",
        "*.attention.wq": "attn_q",
        "*.attention.wk": "attn_k",
        "*.attention.wv": "attn_v",
        "*.attention.wo": "attn_output",
    }
)
LLAMA = MIXTURE | INTERLEAVED | _OF_META | mixture("feed_forward")
LLAMA_4 = DECODER | mixture("feed_forward")
LLAMA_4 |= {
    **{f"*.feed_forward.{role}_proj": to(f"ffn_{role}") for role in ("gate", "up", "down")},
    "*.feed_forward.experts.down_proj": to("ffn_down_exps", Step.TRANSPOSE),
    "*.feed_forward.experts.gate_up_proj": cut(
        gate=to("ffn_gate_exps", Step.TRANSPOSE, Step.FIRST_HALF),
        up=to("ffn_up_exps", Step.TRANSPOSE, Step.SECOND_HALF),
    ),
}
GRANITE = LLAMA | {
    "*.block_sparse_moe.input_linear": GATE_THEN_UP,
    "*.block_sparse_moe.output_linear": to("ffn_down_exps"),
    "*.block_sparse_moe.router.layer": to("ffn_gate_inp"),
}
GEMMA = with_norms_plus_1(DECODER)
GEMMA_2 = with_norms_plus_1(DECODER | NORMS_AFTER)
GEMMA_4 = DECODER | NORMS_AFTER | {"*.experts.gate_up_proj": GATE_THEN_UP}
GEMMA_4 |= as_they_are(
    {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "*.per_layer_input_gate": "inp_gate",
        "*.per_layer_projection": "proj",
        "*.post_per_layer_input_norm": "post_norm",
        "*.layer_scalar": "layer_output_scale",
        "*.pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "*.post_feedforward_layernorm_1": "post_ffw_norm_1",
        "*.post_feedforward_layernorm_2": "post_ffw_norm_2",
        "*.experts.down_proj": "ffn_down_exps",
        "*.router.proj": "ffn_gate_inp",
        "*.router.scale": "ffn_gate_inp.scale",
        "*.router.per_expert_scale": "ffn_down_exps.scale",
    }
)
# These read the norm before the MLP under another name.
_POST_ATTENTION_NORM = {"*.post_attention_layernorm": to("post_attention_norm")}
SEED = DECODER | _POST_ATTENTION_NORM
GLM_4_MIXTURE = MIXTURE | DRAFT | _POST_ATTENTION_NORM
GPT_OSS = SEED | {
    "*.self_attn.sinks": to("attn_sinks"),
    "*.mlp.router": to("ffn_gate_inp"),
    "*.mlp.experts.down_proj": to("ffn_down_exps", Step.TRANSPOSE),
    "*.mlp.experts.down_proj_bias": to("ffn_down_exps.bias"),
    "*.mlp.experts.gate_up_proj": cut(
        gate=to("ffn_gate_exps", Step.TRANSPOSE, Step.EVEN_ROWS),
        up=to("ffn_up_exps", Step.TRANSPOSE, Step.ODD_ROWS),
    ),
    "*.mlp.experts.gate_up_proj_bias": cut(
        gate=to("ffn_gate_exps.bias", Step.EVEN_ROWS), up=to("ffn_up_exps.bias", Step.ODD_ROWS)
    ),
}
DEEPSEEK_2 = MIXTURE | DRAFT
DEEPSEEK_2 |= {
    "*.self_attn.q_a_proj": to("attn_q_a"),
    "*.self_attn.q_a_layernorm": to("attn_q_a_norm"),
    "*.self_attn.q_b_proj": to("attn_q_b"),
    "*.self_attn.kv_a_proj_with_mqa": to("attn_kv_a_mqa"),
    "*.self_attn.kv_a_layernorm": to("attn_kv_a_norm"),
    "*.self_attn.kv_b_proj": cut(
        k=to("attn_k_b", Step.LATENT_KEYS, Step.TRANSPOSE), v=to("attn_v_b", Step.LATENT_VALUES)
    ),
}
QWEN_3_NEXT = with_norms_plus_1(GLM_4_MIXTURE) | {
    "*.linear_attn.norm": to("ssm_norm"),
    "*.linear_attn.A_log": to("ssm_a", Step.MINUS_EXP),
    "*.linear_attn.dt_bias": to("ssm_dt.bias"),
    "*.linear_attn.conv1d": to("ssm_conv1d", Step.SQUEEZE),
    "*.linear_attn.in_proj_ba": to("ssm_ba"),
    "*.linear_attn.in_proj_qkvz": cut(
        qkv=to("attn_qkv", Step.QKV_OF_QKVZ), z=to("attn_gate", Step.Z_OF_QKVZ)
    ),
    "*.linear_attn.out_proj": to("ssm_out"),
}
QWEN_3_5 = QWEN_3_NEXT | {
    "*.linear_attn.A_log": to("ssm_a", Step.TILE_VALUE_ROWS, Step.MINUS_EXP),
    "*.linear_attn.dt_bias": to("ssm_dt.bias", Step.TILE_VALUE_ROWS),
    "*.linear_attn.conv1d": to("ssm_conv1d", Step.SQUEEZE, Step.TILE_VALUES_OF_QKV),
    "*.linear_attn.in_proj_qkv": to("attn_qkv", Step.TILE_VALUES_OF_QKV),
    "*.linear_attn.in_proj_z": to("attn_gate", Step.TILE_VALUE_ROWS),
    "*.linear_attn.in_proj_a": to("ssm_alpha", Step.TILE_VALUE_ROWS),
    "*.linear_attn.in_proj_b": to("ssm_beta", Step.TILE_VALUE_ROWS),
    "*.linear_attn.out_proj": to("ssm_out", Step.TILE_VALUE_COLUMNS),
}
LFM_2 = DECODER | _NUMBERED_MLP | mixture("feed_forward")
LFM_2 |= {
    "embedding_norm": to("token_embd_norm"),
    "*.operator_norm": to("attn_norm"),
    "*.conv.conv": to("shortconv.conv", Step.SQUEEZE),
    "*.conv.in_proj": to("shortconv.in_proj"),
    "*.conv.out_proj": to("shortconv.out_proj"),
    "*.self_attn.q_layernorm": to("attn_q_norm"),
    "*.self_attn.k_layernorm": to("attn_k_norm"),
    "*.self_attn.out_proj": to("attn_output"),
}
PHI_2 = DECODER | {
    "final_layernorm": to("output_norm"),
    "*.self_attn.dense": to("attn_output"),
    "*.mlp.fc1": to("ffn_up"),
    "*.mlp.fc2": to("ffn_down"),
}
PHI_3 = DECODER | {"*.self_attn.qkv_proj": to("attn_qkv"), "*.mlp.gate_up_proj": to("ffn_up")}
GLM_4 = PHI_3 | {
    "*.self_attn.q_proj": to("attn_q", Step.HALVES_FOR_SECTIONS),
    "*.self_attn.k_proj": to("attn_k", Step.HALVES_FOR_SECTIONS),
    "*.post_self_attn_layernorm": to("post_attention_norm"),
    "*.post_mlp_layernorm": to("post_ffw_norm"),
}
STARCODER_2 = DECODER | {"*.mlp.c_fc": to("ffn_up"), "*.mlp.c_proj": to("ffn_down")}
GPT_2 = {
    "wte": to("token_embd"),
    "wpe": to("position_embd"),
    "ln_f": to("output_norm"),
    "lm_head": to("output"),
    "*.ln_1": to("attn_norm"),
    "*.ln_2": to("ffn_norm"),
    "*.attn.c_attn": to("attn_qkv", Step.TRANSPOSE),
    "*.attn.c_proj": to("attn_output", Step.TRANSPOSE),
    "*.mlp.c_fc": to("ffn_up", Step.TRANSPOSE),
    "*.mlp.c_proj": to("ffn_down", Step.TRANSPOSE),
}
BLOOM = DECODER | {
    "word_embeddings": to("token_embd"),
    "word_embeddings_layernorm": to("token_embd_norm"),
    "ln_f": to("output_norm"),
    "*.self_attention.query_key_value": to("attn_qkv", Step.QKV_APART),
    "*.self_attention.dense": to("attn_output"),
    "*.mlp.dense_h_to_4h": to("ffn_up"),
    "*.mlp.dense_4h_to_h": to("ffn_down"),
}
GPT_NEOX = BLOOM | {
    "embed_in": to("token_embd"),
    "embed_out": to("output"),
    "final_layer_norm": to("output_norm"),
    "*.attention.query_key_value": to("attn_qkv", Step.QKV_APART),
    "*.attention.dense": to("attn_output"),
}
BERT = {
    "embeddings.word_embeddings": to("token_embd"),
    "embeddings.position_embeddings": to("position_embd", Step.WITHOUT_PADDING_POSITIONS),
    "embeddings.token_type_embeddings": to("token_types"),
    "embeddings.LayerNorm": to("token_embd_norm"),
    "classifier": to("cls.output"),
    "classifier.dense": to("cls"),
    "classifier.out_proj": to("cls.output"),
    "*.attention.self.query": to("attn_q"),
    "*.attention.self.key": to("attn_k"),
    "*.attention.self.value": to("attn_v"),
    "*.attention.output.dense": to("attn_output"),
    "*.attention.output.LayerNorm": to("attn_output_norm"),
    "*.intermediate.dense": to("ffn_up"),
    "*.output.dense": to("ffn_down"),
    "*.output.LayerNorm": to("layer_output_norm"),
}
MAMBA = {
    "embeddings": to("token_embd"),
    "embedding": to("token_embd"),
    "norm_f": to("output_norm"),
    "lm_head": to("output"),
    "*.norm": to("attn_norm"),
    "*.mixer.A_log": to("ssm_a", Step.MINUS_EXP),
    "*.mixer.D": to("ssm_d"),
    "*.mixer.conv1d": to("ssm_conv1d", Step.SQUEEZE),
    "*.mixer.dt_proj": to("ssm_dt"),
    "*.mixer.in_proj": to("ssm_in"),
    "*.mixer.x_proj": to("ssm_x"),
    "*.mixer.out_proj": to("ssm_out"),
}
MAMBA_2 = MAMBA | {
    "*.mixer.A_log": to("ssm_a", Step.AS_A_COLUMN, Step.MINUS_EXP),
    "*.mixer.D": to("ssm_d", Step.AS_A_COLUMN),
    "*.mixer.dt_bias": to("ssm_dt.bias"),
    "*.mixer.norm": to("ssm_norm", Step.BY_GROUP),
}
