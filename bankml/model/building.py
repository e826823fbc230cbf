"""Builds each block that an architecture describes from a file's tensors."""

import math
from dataclasses import replace

import numpy as np

from bankml.architectures import blocks
from bankml.architectures.record import QKV
from bankml.model import layers, mixers
from bankml.model.tensors import Tensors
from bankml_kernels.ops.online_softmax import NO_WINDOW, Sight, full_sight


def build_block(tensors: Tensors, layer: int) -> layers.Block:
    file, spec = tensors.of_block(layer), tensors.config.blocks[layer]
    has_own_norms = isinstance(spec.feed_forward, blocks.DenseAndExperts)
    return layers.Block(
        name=f"blk.{layer}",
        attn_norm=file.norm("attn_norm"),
        mixer=_mixer(file, spec.mixer),
        attn_post_norm=file.norm("post_attention_norm") if spec.post_norms else None,
        ffn_norm=None if has_own_norms else file.norm(spec.ffn_norm),
        feed_forward=_feed_forward(file, spec.feed_forward),
        ffn_post_norm=file.norm("post_ffw_norm") if spec.post_norms else None,
        per_layer=_per_layer(file, layer, spec.per_layer_width) if spec.per_layer_width else None,
        scale=_scale(file) if spec.scaled else None,
        cache_of=spec.mixer.cache_of if isinstance(spec.mixer, blocks.Attention) else None,
    )


def _mixer(
    file: Tensors, spec: blocks.Attention | blocks.GatedDelta | blocks.ShortConvolution
) -> mixers.Mixer:
    if isinstance(spec, blocks.Attention):
        return _attention(file, spec)
    return _gated_delta(file, spec) if isinstance(spec, blocks.GatedDelta) else _convolution(file)


def _attention(file: Tensors, spec: blocks.Attention) -> mixers.Attention:
    head, rope, has_keys = spec.head_size, spec.rope, spec.cache_of is None
    for kind in "kv":  # for an 8-bit cache
        file.optional(f"attn_{kind}.{kind}_scale", 1)
    for kind in () if has_keys else ("k", "v", "k_norm"):  # a file may have them, and llama.cpp ignores them
        file.unused.pop(f"{file.prefix}attn_{kind}.weight", None)
    if not has_keys and file.has("attn_qkv.weight"):  # or have them fused with Q
        file.implied |= replace(spec, cache_of=None).tensors(file.config.width)
    shape, sight = (spec.heads, spec.kv_heads, head), None
    if spec.window or spec.sinks:
        sinks = file.values("attn_sinks.weight") if spec.sinks else full_sight(spec.heads).sinks
        sight = Sight(spec.window or NO_WINDOW, sinks)
    return mixers.Attention(
        spec=spec,
        qkv=file.inputs("attn_qkv", [kind for kind in QKV if f"{kind}.weight" in file.implied], True),
        q_norm=file.norm("attn_q_norm", spec.query_gain) if spec.head_norms else None,
        k_norm=file.norm("attn_k_norm") if spec.head_norms and has_keys else None,
        v_norm=file.norm_of("attn_v_norm", np.ones(head, np.float32))
        if spec.value_norm and has_keys
        else None,
        rope=file.site("rope", "rope", head, checked=(spec.heads, head, rope.dims, rope.apart))
        if rope
        else None,
        site=file.site("sliding_attention", "sliding_attention", *shape, spec.window)
        if sight
        else file.site("attention", "attention", *shape, checked=(*shape, file.config.trained_context)),
        sight=sight,
        gate=file.site("sigmoid_gate", "sigmoid_gate", spec.heads * head) if spec.gated else None,
        output=file.projection("attn_output"),
    )


def _convolution(file: Tensors) -> mixers.ShortConvolution:
    width, taps = file.implied["shortconv.conv.weight"]
    return mixers.ShortConvolution(
        in_proj=file.projection("shortconv.in_proj"),
        site=file.site("shortconv.conv", "convolution", width, taps, checked=(width,)),
        taps=file.values("shortconv.conv.weight").T.copy(),
        out_proj=file.projection("shortconv.out_proj"),
    )


def _gated_delta(file: Tensors, spec: blocks.GatedDelta) -> mixers.GatedDelta:
    return mixers.GatedDelta(
        spec=spec,
        qkv_z=file.inputs("attn_qkv_gate", ["attn_qkv", "attn_gate"], shares=True),
        beta_alpha=file.inputs("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        conv=file.site("ssm_conv", "ssm_conv", spec.channels, spec.taps),
        taps=file.values("ssm_conv1d.weight").T.copy(),
        rates=file.values("ssm_a"),
        step_bias=file.values("ssm_dt.bias"),
        site=file.site("gated_delta", "gated_delta", spec.key_heads, spec.value_heads, spec.head_size),
        norm=file.norm("ssm_norm"),
        gate=file.site("ssm_swiglu", "swiglu", spec.value_heads * spec.head_size),
        output=file.projection("ssm_out"),
    )


def _feed_forward(
    file: Tensors, spec: blocks.Dense | blocks.Experts | blocks.DenseAndExperts
) -> layers.FeedForward | layers.Experts | layers.DenseAndExperts:
    if isinstance(spec, blocks.Dense):
        return _dense(file, spec)
    if isinstance(spec, blocks.Experts):
        return _experts(file, spec)
    router_scales = file.values("ffn_gate_inp.scale") / np.float32(math.sqrt(file.config.width))
    return layers.DenseAndExperts(
        dense_norm=file.norm("ffn_norm"),
        dense=_dense(file, spec.dense),
        dense_post_norm=file.norm("post_ffw_norm_1"),
        experts_norm=file.norm("pre_ffw_norm_2"),
        router_norm=file.norm_of("router_norm", router_scales),
        experts=_experts(file, spec.experts),
        experts_post_norm=file.norm("post_ffw_norm_2"),
    )


def _dense(file: Tensors, spec: blocks.Dense, suffix: str = "") -> layers.FeedForward:
    kinds = [f"ffn_gate{suffix}", f"ffn_up{suffix}"]
    return layers.FeedForward(
        gate_up=file.inputs(f"ffn_gate_up{suffix}", kinds, shares=suffix != "_exps"),
        gate=file.site(spec.gate + suffix, spec.gate, spec.hidden),
        down=file.projection(f"ffn_down{suffix}"),
    )


def _experts(file: Tensors, spec: blocks.Experts) -> layers.Experts:
    no_bias = np.zeros(spec.count, np.float32)
    return layers.Experts(
        spec=spec,
        router=file.projection("ffn_gate_inp"),
        routing=file.site("routing", "routing", spec.count, spec.used),
        choice_bias=file.values("exp_probs_b.bias") if spec.choice_bias else no_bias,
        chosen=_dense(file, spec.each, "_exps"),
        shared=(_dense(file, spec.shared, "_shexp"), file.values("ffn_gate_inp_shexp.weight"))
        if spec.shared
        else None,
    )


def _per_layer(file: Tensors, layer: int, width: int) -> layers.PerLayerInput:
    return layers.PerLayerInput(
        columns=slice(layer * width, (layer + 1) * width),
        inp_gate=file.projection("inp_gate"),
        gate=file.site("geglu_per_layer", "geglu", width),
        proj=file.projection("proj"),
        post_norm=file.norm("post_norm"),
    )


def _scale(file: Tensors) -> np.float32 | None:
    scale = file.optional("layer_output_scale.weight", 1)
    return None if scale is None else scale[0]
