"""The equations of every built-in cell, written out again in NumPy for one step of one sequence.

Each takes the input projections x (and the "raw" input), the recurrent matrices U, the other weights v, and the states.
"""

import numpy as np


def sigma(x):
    return 1 / (1 + np.exp(-x))


def norm(x, v, name):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * v[f"{name}_gain"] + v[f"{name}_bias"]


def gru(x, U, v, h, r=None, z=None):
    r = sigma(x["r"] + h @ U["r"]) if r is None else r
    z = sigma(x["z"] + h @ U["z"]) if z is None else z
    return z * h + (1 - z) * np.tanh(x["n"] + r * (h @ U["n"] + v["recurrent_bias"]))


def reset_first(x, U, h, z, r=None, extra=None):
    r = sigma(x["r"] + h @ U["r"]) if r is None else r
    return z * h + (1 - z) * np.tanh((x["n"] if extra is None else extra) + (r * h) @ U["n"])


def lstm(x, U, v, h, c, inner=np.tanh, outer=np.tanh, coupled=False):
    def gate(name, cell):
        return sigma(x[name] + h @ U[name] + v.get(f"peep_{name}", 0) * cell) if name in x else 1.0

    f = gate("f", c)
    c = f * c + (1 - f if coupled else gate("i", c)) * inner(x["n"] + h @ U["n"])
    return gate("o", c) * outer(c), c


def ln_gru(x, U, v, h):
    r, z = (sigma(norm(x[k] + h @ U[k], v, k)) for k in "rz")
    return z * h + (1 - z) * np.tanh(norm(x["n"] + r * (h @ U["n"]), v, "n"))


def ln_lstm(x, U, v, h, c):
    i, f, n, o = (norm(x[k] + h @ U[k], v, k) for k in "ifno")
    c = sigma(f) * c + sigma(i) * np.tanh(n)
    return sigma(o) * np.tanh(norm(c, v, "c")), c


def ur_lstm(x, U, v, h, c):
    r, f, n, o = (x[k] + h @ U[k] for k in "rfno")
    f, r = sigma(f + v["forget_bias"]), sigma(r - v["forget_bias"])
    g = r * (1 - (1 - f) ** 2) + (1 - r) * f**2
    c = g * c + (1 - g) * np.tanh(n)
    return sigma(o) * np.tanh(c), c


def gru_2014(x, U, v, h):
    return reset_first(x, U, h, sigma(x["z"] + h @ U["z"]))


def janet(x, U, v, h):
    s = x["f"] + h @ U["f"]
    return sigma(s) * h + (1 - sigma(s - 1)) * np.tanh(x["n"] + h @ U["n"])


def cornn(x, U, v, y, z):
    by_y, by_z = np.split(U["force"], 2)
    z = z + 0.042 * np.tanh(y @ by_y + z @ by_z + x["force"]) - 0.042 * 2.7 * y - 0.042 * 4.7 * z
    return y + 0.042 * z, z


def lem(x, U, v, y, z):
    fast, slow = sigma(x["a"] + y @ U["a"]), sigma(x["b"] + y @ U["b"])
    z = z + fast * (np.tanh(x["z"] + y @ U["z"]) - z)
    return y + slow * (np.tanh(x["y"] + z @ U["y"]) - y), z


def mogrifier_lstm(x, U, v, h, c):
    x = x["raw"]
    x = 2 * sigma(h @ U["q1"]) * x
    h = 2 * sigma(x @ U["r2"]) * h
    x = 2 * sigma(h @ U["q3"]) * x
    h = 2 * sigma(x @ U["r4"]) * h
    x = 2 * sigma(h @ U["q5"]) * x
    inputs = {k: x @ U[k][: len(x)] + v[f"{k}_bias"] for k in "ifno"}
    return lstm(inputs, {k: U[k][len(x) :] for k in "ifno"}, {}, h, c)


def projected_lstm(x, U, v, r, c):
    m, c = lstm(x, U, v, r, c)
    return m @ U["projection"], c


def on_lstm(x, U, v, h, c):
    def cumax(name):
        e = np.exp(x[name] + h @ U[name])
        return np.kron(np.tril(np.ones((len(e), len(e)))) @ e / e.sum(), np.ones(len(h) // len(e)))

    i, f, n, o = (x[k] + h @ U[k] for k in "ifno")
    master_f, master_i = cumax("keep"), 1 - cumax("write")
    c = master_f * (sigma(f) * master_i + 1 - master_i) * c
    c += master_i * (sigma(i) * master_f + 1 - master_f) * np.tanh(n)
    return sigma(o) * np.tanh(c), c


def slstm(x, U, v, h, c, n, m):
    """In true units, which the stabiliser only rescales."""
    i, f, z, o = (x[k] + h @ U[k] for k in "ifzo")
    c, n = sigma(f) * c * np.exp(m) + np.exp(i) * np.tanh(z), sigma(f) * n * np.exp(m) + np.exp(i)
    m = np.maximum(np.log(sigma(f)) + m, i)
    return sigma(o) * c / n, c / np.exp(m), n / np.exp(m), m


def mlstm(x, U, v, h, c, n, m):
    heads = []
    for a, (q, k, value) in enumerate(zip(*(np.split(x[name], len(m)) for name in "qkv"), strict=True)):
        i, f, k = np.exp(x["i"][a]), sigma(x["f"][a]), k / np.sqrt(len(k))
        memory, total = f * c[a] * np.exp(m[a]) + i * np.outer(value, k), f * n[a] * np.exp(m[a]) + i * k
        scale = max(f * np.exp(m[a]), i)
        heads.append((memory @ q / max(abs(total @ q), 1), memory / scale, total / scale, np.log(scale)))
    h, c, n, m = map(np.stack, zip(*heads, strict=True))
    return sigma(x["o"]) * h.ravel(), c, n, m


def deltanet(x, U, v, y, s):
    heads = []
    for a, (q, k, value) in enumerate(zip(*(np.split(x[n] * sigma(x[n]), len(s)) for n in "qkv"), strict=True)):
        q, k, beta = q / np.sqrt(q @ q + 1e-6), k / np.sqrt(k @ k + 1e-6), sigma(x["beta"][a])
        memory = s[a] @ (np.eye(len(k)) - beta * np.outer(k, k)) + beta * np.outer(value, k)
        out = memory @ q
        heads.append((v["gain"] * out / np.sqrt((out**2).mean() + 1e-6 / len(out)), memory))
    y, s = map(np.stack, zip(*heads, strict=True))
    return y.ravel(), s


def sru(x, U, v, h, c):
    f, r = sigma(x["f"] + v["peep_f"] * c), sigma(x["r"] + v["peep_r"] * c)
    c = f * c + (1 - f) * x["n"]
    return r * c + (1 - r) * x.get("highway", x["raw"]) * np.sqrt(3), c


def lru(x, U, v, y, re, im):
    eigenvalues = np.exp(-np.exp(v["nu"]) + 1j * np.exp(v["theta"]))
    gain = np.sqrt(1 - abs(eigenvalues) ** 2) * np.exp(v["log_gain"])
    s = eigenvalues * (re + 1j * im) + gain * (x["re"] + 1j * x["im"])
    real, minus_imaginary = np.split(U["c"], 2)
    return (s @ (real - 1j * minus_imaginary)).real + (x["d"] if "d" in x else v["d"] * x["raw"]), s.real, s.imag


def rg_lru(x, U, v, h):
    a = sigma(v["decay"]) ** (8 * sigma(x["r"]))
    return a * h + np.sqrt(1 - a**2) * sigma(x["i"]) * x.get("x", x["raw"])


EQUATIONS = {
    "indrnn": lambda x, U, v, h: np.maximum(x["h"] + v["recurrent"].clip(-1, 1) * h, 0),
    "multiplicative_lstm": lambda x, U, v, h, c: lstm(x, U, v, x["m"] * (h @ U["m"]), c),
    **{f.__name__: f for f in (janet, cornn, lem, mogrifier_lstm, projected_lstm, on_lstm, slstm, mlstm, deltanet)},
    **{f.__name__: f for f in (sru, lru, rg_lru)},
    "rnn": lambda x, U, v, h: np.tanh(x["h"] + h @ U["h"]),
    "gru": gru,
    "gru_no_reset": lambda *a: gru(*a, r=1.0),
    "gru_no_update": lambda *a: gru(*a, z=0.0),
    "gru_2014": gru_2014,
    "mut2": gru_2014,
    "mgu": lambda x, U, v, h: reset_first(x, U, h, z := sigma(x["z"] + h @ U["z"]), 1 - z),
    "mut1": lambda x, U, v, h: reset_first(x, U, h, sigma(x["z"]), extra=np.tanh(x["n"]) + v["candidate_bias"]),
    "mut3": lambda x, U, v, h: reset_first(x, U, h, sigma(x["z"] + np.tanh(h) @ U["z"])),
    "min_gru": lambda x, U, v, h: sigma(x["z"]) * h + sigma(-x["z"]) * x["n"],
    "min_lstm": lambda x, U, v, h: (sigma(x["f"]) * h + sigma(x["i"]) * x["n"]) / (sigma(x["f"]) + sigma(x["i"])),
    **dict.fromkeys(["lstm", "peephole_lstm", "lstm_no_input", "lstm_no_forget", "lstm_no_output"], lstm),
    "lstm_coupled": lambda *a: lstm(*a, coupled=True),
    "lstm_no_input_activation": lambda *a: lstm(*a, inner=lambda x: x),
    "lstm_no_output_activation": lambda *a: lstm(*a, outer=lambda x: x),
    "ln_gru": ln_gru,
    "ln_lstm": ln_lstm,
    "ur_lstm": ur_lstm,
}
