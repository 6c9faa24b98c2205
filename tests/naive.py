"""The mathematics again, in float64 loops that share nothing with the package."""

import math

import numpy as np


def cosine(a, b):
    return float(a @ b / math.sqrt(a @ a) / math.sqrt(b @ b))


def cosines(x, w):
    return np.array([[cosine(row, column) for column in w] for row in x])


def arcface(c, m):
    theta = math.acos(max(-1, min(1, c)))
    return math.cos(theta + m) if theta + m < math.pi else c - m * math.sin(m)


def probability(row, label, entry, scale):
    logits = [scale * (entry if j == label else c) for j, c in enumerate(row)]
    return math.exp(logits[label]) / sum(map(math.exp, logits))


def mean_loss(x, w, labels, entries, scale):
    rows = zip(cosines(x, w), labels, entries, strict=True)
    return np.mean([-math.log(probability(row, y, z, scale)) for row, y, z in rows])


def head_loss(kind, x, w, labels, scale, held, d=None, bias=None):
    """`held` is the (x, w) that a head reads where it stops the gradient."""
    c, n = cosines(x, w), len(x)
    own = [c[i, labels[i]] for i in range(n)]
    others = [(i, j) for i in range(n) for j in range(len(w)) if j != labels[i]]
    extra = 0
    if kind == "FairClassMargin":
        entries = [arcface(own[i], d[labels[i]] * 0.3) for i in range(n)]
    elif kind == "LookalikeMargin":  # `d` is the isolation.
        entries = [arcface(value, 0.3) for value in own]
        extra = 0.2 * scale * np.mean(lookalike_penalties(x, held[1], labels, d))
    elif kind == "ArcFace":
        entries = [arcface(value, 0.5) for value in own]
    elif kind == "CosFace":
        entries = [value - 0.35 for value in own]
    elif kind == "MagFace":
        lengths = [min(110, max(10, math.sqrt(row @ row))) for row in x]
        entries = [
            math.cos(math.acos(value) + 0.45 + 0.35 * (a - 10) / 100) if value > 0 else value
            for value, a in zip(own, lengths, strict=True)
        ]
        extra = 35 * np.mean([a / 110**2 + 1 / a for a in lengths])
    elif kind == "AdaFace":
        lengths = np.array([math.sqrt(row @ row) for row in held[0]])
        mean, std = 0.99 * 20 + 0.01 * lengths.mean(), 0.99 * 100 + 0.01 * lengths.std(ddof=1)
        entries = []
        for value, length in zip(own, lengths, strict=True):
            q = max(-1, min(1, 0.333 * (length - mean) / (std + 0.001)))
            angle = max(0, min(math.pi, math.acos(value) - 0.4 * q))
            entries.append(math.cos(angle) - 0.4 * (1 + q))
    elif kind == "CIFP":
        fixed = cosines(x, held[1])
        rest = [(i, j) for i, j in others if c[i, j] <= own[i]]
        k = math.ceil(len(rest) / (len(w) - 1))
        t = sorted((c[place] for place in rest), reverse=True)[k - 1] if k else math.inf
        entries = []
        for i in range(n):
            hard = [j for row, j in rest if row == i and c[i, j] > t]
            squares = [(fixed if c[i, j] >= own[i] - 0.35 else c)[i, j] ** 2 for j in hard]
            entries.append(own[i] - 0.35 - (1 + fixed[i, labels[i]]) * np.mean(squares or [0]))
    else:
        largest = sorted(others, key=lambda place: -c[place])[:n]
        entries = []
        for i in range(n):
            squares = [c[i, j] ** 2 for row, j in largest if row == i and c[i, j] < own[i] - 0.35]
            entries.append(own[i] - 0.35 - bias[i] - np.mean(squares or [0]))
    return mean_loss(x, w, labels, entries, scale) + extra


def lookalike_penalties(x, w, labels, isolation):
    pairs = [(i, j) for i in range(len(x)) for j in range(len(x)) if labels[i] != labels[j]]
    similar = {(i, j): cosine(w[labels[i]], w[labels[j]]) for i, j in pairs}
    spread = math.sqrt(np.mean([value**2 for value in similar.values()]))
    penalties = []
    for i, label in enumerate(labels):
        alike = {j: s / spread - 1 for (row, j), s in similar.items() if row == i and s > spread}
        total = sum(weight * cosine(x[i], x[j]) for j, weight in alike.items())
        penalties.append(isolation[label] * total / max(sum(alike.values()), 1))
    return penalties


def class_isolation(w, references, nearest, wide, neighbours):
    def ranked(c):
        return sorted(((cosine(w[c], w[r]), r) for r in references if r != c), reverse=True)

    contrast = {}
    for r in references:
        values = [value for value, _ in ranked(r)]
        contrast[r] = np.mean(values[:nearest]) - np.mean(values[:wide])
    means = [np.mean([contrast[r] for _, r in ranked(c)[:neighbours]]) for c in range(len(w))]
    return [min(2, max(0, (mean - np.mean(means)) / np.std(means))) for mean in means]


def gradient(function, point, step=1e-6):
    result = np.zeros_like(point)
    for place in np.ndindex(point.shape):
        moved = np.zeros_like(point)
        moved[place] = step
        result[place] = (function(point + moved) - function(point - moved)) / (2 * step)
    return result


def favoritism(x, w, labels, f, d, reading, scale, margin, gamma, h):
    """f_c and d_c after an epoch of (x, labels)."""
    seen = {}
    for row, y in zip(cosines(x, w), labels, strict=True):
        m = {"margin": d[y] * margin, "plain": 0, "base": margin}[reading]
        seen.setdefault(y, []).append(probability(row, y, arcface(row[y], m), scale))
    means = {y: sum(values) / len(values) for y, values in seen.items()}
    f, d = list(f), list(d)
    for y, mean in means.items():
        f[y] = mean - sum(means.values()) / len(means)
        d[y] = 2 / (1 + math.exp(gamma * f[y] * (1 if f[y] < 0 else h)))
    return f, d


def rates(genuine, impostor, threshold):
    return np.mean(np.array(impostor) > threshold), np.mean(np.array(genuine) <= threshold)


def eer(genuine, impostor):
    cuts = [*sorted({*genuine, *impostor}, reverse=True), -math.inf]
    points = [rates(genuine, impostor, cut) for cut in cuts]
    for (x0, y0), (x1, y1) in zip(points, points[1:], strict=False):  # noqa: RUF007
        if x0 <= y0 and x1 >= y1 and (x0, y0) != (x1, y1):
            return x0 + (x1 - x0) * (y0 - x0) / (y0 - x0 + x1 - y1)
    raise AssertionError("the curve never crosses")


def auc(genuine, impostor):
    return np.mean([(g > i) + (g == i) / 2 for g in genuine for i in impostor])


def threshold(impostor, fmr):
    return min(cut for cut in impostor if np.mean(np.array(impostor) > cut) <= fmr)


def gini(values):
    n = len(values)
    total = sum(abs(a - b) for a in values for b in values)
    return n / (n - 1) * total / (2 * n * n * np.mean(values))
