"""Builds each block that an architecture describes from a file's tensors."""

import math
from dataclasses import replace

import numpy as np

from bankml.architectures import blocks
from bankml.architectures.record import QKV
from bankml.model import layers, mixers
from bankml.model.tensors import Tensors
from bankml_kernels.ops.online_softmax import NO_WINDOW, Sight, full_sight


def build_block(file: Tensors, layer: int) -> layers.Block:
    name, spec = f"blk.{layer}", file.config.blocks[layer]
    has_own_norms = isinstance(spec.feed_forward, blocks.DenseAndExperts)
    return layers.Block(
        name=name,
        attn_norm=file.norm(f"{name}.attn_norm"),
        mixer=_mixer(file, name, spec.mixer),
        attn_post_norm=file.norm(f"{name}.post_attention_norm") if spec.post_norms else None,
        ffn_norm=None if has_own_norms else file.norm(f"{name}.{spec.ffn_norm}"),
        feed_forward=_feed_forward(file, name, spec.feed_forward),
        ffn_post_norm=file.norm(f"{name}.post_ffw_norm") if spec.post_norms else None,
        per_layer=_per_layer(file, name, layer, spec.per_layer_width) if spec.per_layer_width else None,
        scale=_scale(file, name) if spec.scaled else None,
        cache_of=spec.mixer.cache_of if isinstance(spec.mixer, blocks.Attention) else None,
    )


def _mixer(
    file: Tensors, name: str, spec: blocks.Attention | blocks.GatedDelta | blocks.ShortConvolution
) -> mixers.Mixer:
    if isinstance(spec, blocks.Attention):
        return _attention(file, name, spec)
    return _gated_delta(file, name, spec) if isinstance(spec, blocks.GatedDelta) else _convolution(file, name)


def _attention(file: Tensors, name: str, spec: blocks.Attention) -> mixers.Attention:
    head, rope, has_keys = spec.head_size, spec.rope, spec.cache_of is None
    for kind in "kv":  # for an 8-bit cache
        file.optional(f"{name}.attn_{kind}.{kind}_scale", 1)
    for kind in () if has_keys else ("k", "v", "k_norm"):  # a file may have them, and llama.cpp ignores them
        file.unused.pop(f"{name}.attn_{kind}.weight", None)
    if not has_keys and f"{name}.attn_qkv.weight" in file.unused:  # or have them fused with Q
        whole = replace(spec, cache_of=None).tensors(file.config.width)
        file.implied |= {f"{name}.{kind}": shape for kind, shape in whole.items()}
    shape, sight = (spec.heads, spec.kv_heads, head), None
    if spec.window or spec.sinks:
        sinks = file.values(f"{name}.attn_sinks.weight") if spec.sinks else full_sight(spec.heads).sinks
        sight = Sight(spec.window or NO_WINDOW, sinks)
    return mixers.Attention(
        spec=spec,
        qkv=file.inputs(
            name, "attn_qkv", [kind for kind in QKV if f"{name}.{kind}.weight" in file.implied], True
        ),
        q_norm=file.norm(f"{name}.attn_q_norm", spec.query_gain) if spec.head_norms else None,
        k_norm=file.norm(f"{name}.attn_k_norm") if spec.head_norms and has_keys else None,
        v_norm=file.norm_of(f"{name}.attn_v_norm", np.ones(head, np.float32))
        if spec.value_norm and has_keys
        else None,
        rope=file.site(f"{name}.rope", "rope", head, checked=(spec.heads, head, rope.dims, rope.apart))
        if rope
        else None,
        site=file.site(f"{name}.sliding_attention", "sliding_attention", *shape, spec.window)
        if sight
        else file.site(
            f"{name}.attention", "attention", *shape, checked=(*shape, file.config.trained_context)
        ),
        sight=sight,
        gate=file.site(f"{name}.sigmoid_gate", "sigmoid_gate", spec.heads * head) if spec.gated else None,
        output=file.projection(f"{name}.attn_output"),
    )


def _convolution(file: Tensors, name: str) -> mixers.ShortConvolution:
    width, taps = file.implied[f"{name}.shortconv.conv.weight"]
    return mixers.ShortConvolution(
        in_proj=file.projection(f"{name}.shortconv.in_proj"),
        site=file.site(f"{name}.shortconv.conv", "convolution", width, taps, checked=(width,)),
        taps=file.values(f"{name}.shortconv.conv.weight").T.copy(),
        out_proj=file.projection(f"{name}.shortconv.out_proj"),
    )


def _gated_delta(file: Tensors, name: str, spec: blocks.GatedDelta) -> mixers.GatedDelta:
    return mixers.GatedDelta(
        spec=spec,
        qkv_z=file.inputs(name, "attn_qkv_gate", ["attn_qkv", "attn_gate"], shares=True),
        beta_alpha=file.inputs(name, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        conv=file.site(f"{name}.ssm_conv", "ssm_conv", spec.channels, spec.taps),
        taps=file.values(f"{name}.ssm_conv1d.weight").T.copy(),
        rates=file.values(f"{name}.ssm_a"),
        step_bias=file.values(f"{name}.ssm_dt.bias"),
        site=file.site(
            f"{name}.gated_delta", "gated_delta", spec.key_heads, spec.value_heads, spec.head_size
        ),
        norm=file.norm(f"{name}.ssm_norm"),
        gate=file.site(f"{name}.ssm_swiglu", "swiglu", spec.value_heads * spec.head_size),
        output=file.projection(f"{name}.ssm_out"),
    )


def _feed_forward(
    file: Tensors, name: str, spec: blocks.Dense | blocks.Experts | blocks.DenseAndExperts
) -> layers.FeedForward | layers.Experts | layers.DenseAndExperts:
    if isinstance(spec, blocks.Dense):
        return _dense(file, name, spec)
    if isinstance(spec, blocks.Experts):
        return _experts(file, name, spec)
    router_scales = file.values(f"{name}.ffn_gate_inp.scale") / np.float32(math.sqrt(file.config.width))
    return layers.DenseAndExperts(
        dense_norm=file.norm(f"{name}.ffn_norm"),
        dense=_dense(file, name, spec.dense),
        dense_post_norm=file.norm(f"{name}.post_ffw_norm_1"),
        experts_norm=file.norm(f"{name}.pre_ffw_norm_2"),
        router_norm=file.norm_of(f"{name}.router_norm", router_scales),
        experts=_experts(file, name, spec.experts),
        experts_post_norm=file.norm(f"{name}.post_ffw_norm_2"),
    )


def _dense(file: Tensors, name: str, spec: blocks.Dense, suffix: str = "") -> layers.FeedForward:
    kinds = [f"ffn_gate{suffix}", f"ffn_up{suffix}"]
    return layers.FeedForward(
        gate_up=file.inputs(name, f"ffn_gate_up{suffix}", kinds, shares=suffix != "_exps"),
        gate=file.site(f"{name}.{spec.gate}{suffix}", spec.gate, spec.hidden),
        down=file.projection(f"{name}.ffn_down{suffix}"),
    )


def _experts(file: Tensors, name: str, spec: blocks.Experts) -> layers.Experts:
    no_bias = np.zeros(spec.count, np.float32)
    return layers.Experts(
        spec=spec,
        router=file.projection(f"{name}.ffn_gate_inp"),
        routing=file.site(f"{name}.routing", "routing", spec.count, spec.used),
        choice_bias=file.values(f"{name}.exp_probs_b.bias") if spec.choice_bias else no_bias,
        chosen=_dense(file, name, spec.each, "_exps"),
        shared=(_dense(file, name, spec.shared, "_shexp"), file.values(f"{name}.ffn_gate_inp_shexp.weight"))
        if spec.shared
        else None,
    )


def _per_layer(file: Tensors, name: str, layer: int, width: int) -> layers.PerLayerInput:
    return layers.PerLayerInput(
        columns=slice(layer * width, (layer + 1) * width),
        inp_gate=file.projection(f"{name}.inp_gate"),
        gate=file.site(f"{name}.geglu_per_layer", "geglu", width),
        proj=file.projection(f"{name}.proj"),
        post_norm=file.norm(f"{name}.post_norm"),
    )


def _scale(file: Tensors, name: str) -> np.float32 | None:
    scale = file.optional(f"{name}.layer_output_scale.weight", 1)
    return None if scale is None else scale[0]
