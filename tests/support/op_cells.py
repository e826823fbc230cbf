"""A right kernel for each op, as a cell would have it."""

CELLS = {
    "norm": """
@bankml.op("norm")
def mine(x, weight, epsilon, out):
    rows, width = x.shape
    for row in range(rows):
        total = np.float32(0)
        for i in range(width):
            total += x[row, i] * x[row, i]
        scale = np.float32(1) / np.sqrt(total / np.float32(width) + epsilon)
        for j in range(width):
            out[row, j] = x[row, j] * scale * weight[j]
""",
    "swiglu": """
@bankml.op("swiglu")
def mine(gate, up, out):
    for token in range(len(gate)):
        for i in range(gate.shape[1]):
            g = gate[token, i]
            out[token, i] = g / (np.float32(1) + np.exp(-g)) * up[token, i]
""",
    "rope": """
@bankml.op("rope")
def mine(x, table, apart):
    for token in range(len(x)):
        for head in range(x.shape[1]):
            for pair in range(table.shape[2] // 2):
                i = pair if apart > 1 else 2 * pair
                j = i + apart
                a, b = x[token, head, i], x[token, head, j]
                x[token, head, i] = a * table[token, 0, i] + b * table[token, 1, i]
                x[token, head, j] = a * table[token, 0, j] + b * table[token, 1, j]
""",
    "convolution": """
@bankml.op("convolution")
def mine(b, c, x, taps, history, out):
    for token in range(len(out)):
        for i in range(out.shape[1]):
            older, old, new = history[0, i], history[1, i], b[token, i] * x[token, i]
            out[token, i] = c[token, i] * (older * taps[0, i] + old * taps[1, i] + new * taps[2, i])
            history[0, i], history[1, i] = old, new
""",
    "attention": """
from bankml_kernels.ops import key_at, value_at

@bankml.op("attention")
def mine(q, places, cache, position, out):
    size = q.shape[1]
    for row in range(len(q)):
        cells, head = position[0] + places[row, 0] + 1, places[row, 1]
        top, total = np.float32(-np.inf), np.float32(0)
        for dim in range(size):
            out[row, dim] = 0
        for cell in range(cells):
            score = np.float32(0)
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
}
