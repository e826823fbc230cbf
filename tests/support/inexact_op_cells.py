"""A right float32 kernel for each op that has no exact one, as a cell would have it."""

_GATE = """
@bankml.op("{}")
def mine(gate, up, out):
    one = np.float32(1)
    for token in range(len(gate)):
        for i in range(gate.shape[1]):
            g, u = gate[token, i], up[token, i]
            {}
"""
CELLS = {
    "sliding_attention": """
from bankml_kernels.ops import key_at, value_at

@bankml.op("sliding_attention")
def mine(q, places, cache, position, window, sinks, out):
    size, ring = q.shape[1], 64 * len(cache.keys)
    for row in range(len(q)):
        end, head = position[0] + places[row, 0] + 1, places[row, 1]
        top, total = sinks[row], np.float32(1)
        for dim in range(size):
            out[row, dim] = 0
        for token in range(max(0, end - window), end):
            score, cell = np.float32(0), token % ring
            for i in range(size):
                score += q[row, i] * key_at(cache, cell, head, i)
            score /= np.sqrt(np.float32(size))
            higher = max(top, score)
            shrink, weight = np.exp(top - higher), np.exp(score - higher)
            top, total = higher, total * shrink + weight
            for dim in range(size):
                out[row, dim] = out[row, dim] * shrink + weight * value_at(cache, cell, head, dim)
        for dim in range(size):
            out[row, dim] /= total
""",
    "geglu": _GATE.format(
        "geglu",
        "z = np.float32(0.79788456) * (g + np.float32(0.044715) * g * g * g); "
        "out[token, i] = g * (one + np.tanh(z)) * u / 2",
    ),
    "swiglu_oai": _GATE.format(
        "swiglu_oai",
        "g, u = min(g, 7 * one), min(max(u, -7 * one), 7 * one); "
        "out[token, i] = g / (one + np.exp(np.float32(-1.702) * g)) * (u + one)",
    ),
    "sigmoid_gate": _GATE.format("sigmoid_gate", "out[token, i] = u / (one + np.exp(-g))"),
    "softcap": """
@bankml.op("softcap")
def mine(x, cap, out):
    for token in range(len(x)):
        for i in range(x.shape[1]):
            y = x[token, i] / cap
            out[token, i] = cap * np.tanh(y)
""",
    "ssm_conv": """
@bankml.op("ssm_conv")
def mine(x, taps, history, out):
    past = len(history)
    for token in range(len(x)):
        for i in range(x.shape[1]):
            total = x[token, i] * taps[past, i]
            for age in range(past):
                total += history[age, i] * taps[age, i]
                history[age, i] = history[age + 1, i] if age + 1 < past else x[token, i]
            out[token, i] = total / (np.float32(1) + np.exp(-total))
""",
    "gated_delta": """
@bankml.op("gated_delta")
def mine(qkv, decay, beta, heads, state, out):
    size, key_heads = out.shape[2], (qkv.shape[1] - out.shape[1]) // 2
    for place in range(len(heads)):
        head = heads[place]
        own = head % key_heads
        for token in range(len(qkv)):
            for column in range(size):
                kept, recalled, result = decay[token, head], np.float32(0), np.float32(0)
                for row in range(size):
                    recalled += qkv[token, key_heads + own, row] * state[place, row, column]
                change = beta[token, head] * (qkv[token, 2 * key_heads + head, column] - kept * recalled)
                for row in range(size):
                    new = kept * state[place, row, column] + qkv[token, key_heads + own, row] * change
                    state[place, row, column] = new
                    result += qkv[token, own, row] * new
                out[token, head, column] = result
""",
    "routing": """
@bankml.op("routing")
def mine(logits, bias, is_sigmoid, chosen, weights):
    one, experts = np.float32(1), len(bias)
    for token in range(len(logits)):
        top, everyone, total = logits[token, 0], np.float32(0), np.float32(0)
        for i in range(experts):
            top = max(top, logits[token, i])
        for i in range(experts):
            everyone += np.exp(logits[token, i] - top)
        for rank in range(chosen.shape[1]):
            best = -np.inf
            for expert in range(experts):
                x = logits[token, expert]
                score = one / (one + np.exp(-x)) if is_sigmoid else np.exp(x - top) / everyone
                key = score + bias[expert]
                for earlier in range(rank):
                    key = -np.inf if chosen[token, earlier] == expert else key
                if key >= best:
                    best, chosen[token, rank], weights[token, rank] = key, expert, score
            total += weights[token, rank]
        for rank in range(chosen.shape[1]):
            weights[token, rank] /= max(total, np.float32(2**-14))
""",
    "hadamard": """
@bankml.op("hadamard")
def mine(x, signs, block, out):
    for token in range(len(x)):
        for i in range(len(signs)):
            out[token, i] = x[token, i] * signs[i] / np.sqrt(np.float32(block))
        gap = block // 2
        while gap:
            for i in range(len(signs)):
                if not i & gap:
                    a, b = out[token, i], out[token, i + gap]
                    out[token, i], out[token, i + gap] = a + b, a - b
            gap //= 2
""",
}
