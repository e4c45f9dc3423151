"""The drafters that transformers lacks, in plain NumPy, from their published descriptions and their files' names.

They share no code with jspec: there is no cache, no batch and no mask array.
"""

import heapq
from functools import partial

import numpy as np


def rms(x, weight, eps):
    return weight * x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


def within(tensors, prefix):
    return {name.removeprefix(prefix): np.float64(x) for name, x in tensors.items() if name.startswith(prefix)}


def swiglu(x, t):
    gate = x @ t["gate_proj.weight"].T
    return (gate * sigmoid(gate) * (x @ t["up_proj.weight"].T)) @ t["down_proj.weight"].T


def rotated(x, positions, theta, share=1.0):
    """`x` is [tokens, heads, d]. Only the first `share` of a head turns."""
    half = int(x.shape[-1] * share) // 2
    turns = np.exp(1j * np.asarray(positions)[:, None, None] * theta ** (-np.arange(half) / half))
    pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * turns
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], -1)


def attend(query, keys, values):
    """One token's heads, over the keys that it may see."""
    group = len(query) // keys.shape[1]
    heads = [softmax(keys[:, h // group] @ q / len(q) ** 0.5) @ values[:, h // group] for h, q in enumerate(query)]
    return np.concatenate(heads)


def convolved(sublayer, u, t):
    """DFlash 2's C_1(F(C_0(u))), or F(u) without its tensors."""
    if not t:
        return sublayer(u)
    _, taps, width = t["base_kernel"].shape
    delta = (u @ t["kernel_projection.weight"].T).reshape(len(u), 2, taps, -1)
    group = np.arange(width) // (width // delta.shape[-1])

    def side(e, x):
        y = np.zeros_like(x)
        for s in range(len(x)):
            for k in range(min(taps, s + 1)):
                y[s] += (t["base_kernel"][e, k] + delta[s, e, k, group]) * x[s - k]
        return y

    return side(1, sublayer(side(0, u)))


def block(config, tensors, table, head, features, anchor):
    """The states and logits of slots 1 and later in a z-lab drafter. `features` end before the anchor."""
    own, n, t = config | config["dflash_config"], len(features), within(tensors, "")
    size, d, eps = own["block_size"], config["head_dim"], config["rms_norm_eps"]
    theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    context = rms(features @ t["fc.weight"].T, t["hidden_norm.weight"], eps)
    y = np.float64(table[[anchor] + [own["mask_token_id"]] * (size - 1)]) * own.get("input_embedding_scale", 1)

    def attention(u, w, sliding):
        causal, reach = (
            own.get("causal_head") or own.get("is_causal", sliding),
            own["sliding_window"] if sliding else 1e9,
        )
        both = np.concatenate([context, u])
        q, k, v = ((both @ w[f"{x}_proj.weight"].T).reshape(n + size, -1, d) for x in "qkv")
        q, k = (rotated(rms(x, w[f"{y}_norm.weight"], eps), range(n + size), theta) for x, y in ((q, "q"), (k, "k")))
        seen = {p: [j for j in range(p + 1 if causal else n + size) if abs(p - j) < reach] for p in range(n, n + size)}
        return np.array([attend(q[p], k[js], v[js]) for p, js in seen.items()]) @ w["o_proj.weight"].T

    for j, kind in enumerate(config["layer_types"]):
        w = within(t, f"layers.{j}.")
        mixing = partial(attention, w=within(w, "self_attn."), sliding=kind == "sliding_attention")
        y = y + convolved(mixing, rms(y, w["input_layernorm.weight"], eps), within(w, "attention_conv."))
        mlp = partial(swiglu, t=within(w, "mlp."))
        y = y + convolved(mlp, rms(y, w["post_attention_layernorm.weight"], eps), within(w, "mlp_conv."))
    h = rms(y, t["norm.weight"], eps)[1:]
    logits, cap = h @ head.T * own.get("output_multiplier", 1), own.get("final_logit_softcapping")
    return h, cap * np.tanh(logits / cap) if cap else logits


def selected(config, tensors, h, logits, previous):
    """DFlash 2's scores for one slot."""
    t, scores = within(tensors, "candidate_selector."), np.full(len(logits), -np.inf)
    for b in np.argsort(-logits)[: config["dflash_config"]["selector_top_k"]]:
        terms = t["predecessor_codebook"][previous] * (t["hidden_projection.weight"] @ h) * t["successor_codebook"][b]
        scores[b] = logits[b] + terms.sum()
    return scores


def jetspec_tree(logits, width, budget):
    """The paths to its nodes, in the order of their making."""
    heap, paths = [(0.0, ())], []
    while heap and len(paths) < budget - 1:
        cost, path = heapq.heappop(heap)
        q = softmax(logits[len(path)])
        for token in np.argsort(-q)[:width].tolist():
            paths.append((*path, token))
            if len(path) + 1 < len(logits):
                heapq.heappush(heap, (cost - np.log(q[token]), paths[-1]))
    return paths[: budget - 1]


def qwen3_5_mlp(x, t, config):
    """For one token."""
    if "gate.weight" not in t:
        return swiglu(x, t)
    p = softmax(t["gate.weight"] @ x)
    best = np.argsort(-p)[: config["num_experts_per_tok"]]
    routed = sum(p[e] / p[best].sum() * swiglu(x, within(t, f"experts.{e}.")) for e in best)
    return routed + sigmoid(t["shared_expert_gate.weight"] @ x) * swiglu(x, within(t, "shared_expert."))


def mtp(config, tensors, table, head, states, following):
    """The logits after `following`, of which token i joins state i. Where the target's states end, its own go on."""
    t, d, rope, states = within(tensors, "mtp."), config["head_dim"], config["rope_parameters"], list(states)
    t |= within(t, "layers.0.") | within(t, "layers.0.self_attn.")

    def norm(x, name):
        return rms(x, 1 + t[f"{name}.weight"], config["rms_norm_eps"])

    def at(i, x):
        return rotated(x[None], [i], rope["rope_theta"], rope["partial_rotary_factor"])[0]

    keys, values = [], []
    for i, token in enumerate(following):
        z = t["fc.weight"] @ np.r_[norm(table[token], "pre_fc_norm_embedding"), norm(states[i], "pre_fc_norm_hidden")]
        u = norm(z, "input_layernorm")
        query, gate = np.split((t["q_proj.weight"] @ u).reshape(-1, 2 * d), 2, axis=1)
        keys.append(at(i, norm((t["k_proj.weight"] @ u).reshape(-1, d), "k_norm")))
        values.append((t["v_proj.weight"] @ u).reshape(-1, d))
        attended = attend(at(i, norm(query, "q_norm")), np.array(keys), np.array(values))
        z = z + t["o_proj.weight"] @ (attended * sigmoid(gate).ravel())
        output = norm(z + qwen3_5_mlp(norm(z, "post_attention_layernorm"), within(t, "mlp."), config), "norm")
        states += [output] * (i + 1 == len(states))
    return head @ output
