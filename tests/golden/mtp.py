"""The logits of a model's MTP blocks, in plain numpy and without any of kgen's code.

    python tests/golden/mtp.py MODEL.gguf 5,94,183 272,1,7 > logits.bin

The trunk reads the first list of tokens. Each token of the second is then the input of one draft
step, whose logits are written as little-endian f32. Nothing is cached: every step computes its
block over all positions. It takes qwen35, qwen35moe and step35 files with unfused tensors.
"""

import sys
from typing import Any

import numpy as np
from gguf import GGUFReader
from gguf.quants import dequantize

Array = np.ndarray[Any, np.dtype[np.float64]]


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def softmax(x: Array) -> Array:
    odds = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


class Model:
    def __init__(self, path: str) -> None:
        reader = GGUFReader(path)
        self.fields = {key: field.contents() for key, field in reader.fields.items()}
        self.arch: str = self.fields["general.architecture"]
        self.is_step = self.arch == "step35"
        self.tensors: dict[str, Array] = {
            t.name.removesuffix(".weight"): dequantize(t.data, t.tensor_type).astype(np.float64)
            for t in reader.tensors
        }
        self.blocks = self.setting("nextn_predict_layers")
        self.layers = self.setting("block_count") - self.blocks
        self.epsilon = self.setting("attention.layer_norm_rms_epsilon")

    def setting(self, key: str, layer: int | None = None, default: Any = None) -> Any:
        value = self.fields.get(f"{self.arch}.{key}", default)
        return value[layer] if layer is not None and isinstance(value, list) else value

    def first_of(self, *names: str) -> str:
        return next(name for name in names if name in self.tensors)

    def norm(self, x: Array, name: str) -> Array:
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return np.asarray(x / rms * self.tensors[name])

    def project(self, x: Array, name: str) -> Array:
        return x @ np.atleast_2d(self.tensors[name]).T

    def rope(self, x: Array, windowed: bool) -> Array:
        width = self.setting("rope.dimension_count", default=x.shape[-1])
        if windowed:
            base, divisor = self.setting("rope.freq_base_swa", default=1e4), 1.0
        else:
            base = self.setting("rope.freq_base")
            divisor = self.setting("rope.scaling.factor", default=1.0)
            width //= 2 if self.is_step else 1
        half = width // 2
        rates = base ** (-np.arange(half) / half) / divisor
        angles = np.outer(np.arange(len(x)), rates)[:, None]
        a, b, cos, sin = x[..., :half], x[..., half:width], np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos, x[..., width:]], -1)

    def attention(self, x: Array, layer: int) -> Array:
        blk, count = f"blk.{layer}", len(x)
        heads, size = (
            self.setting("attention.head_count", layer),
            self.setting("attention.key_length"),
        )
        q = self.project(x, f"{blk}.attn_q").reshape(count, heads, -1)
        k, v = (self.project(x, f"{blk}.attn_{it}").reshape(count, -1, size) for it in "kv")
        gate = self.project(x, f"{blk}.attn_gate")[..., None] if self.is_step else q[..., size:]
        windowed = self.setting("attention.sliding_window_pattern", layer, False)
        q = self.rope(self.norm(q[..., :size], f"{blk}.attn_q_norm"), windowed)
        k = self.rope(self.norm(k, f"{blk}.attn_k_norm"), windowed)
        k, v = (it.astype(np.float16).astype(np.float64) for it in (k, v))
        k, v = (it.repeat(heads // it.shape[1], 1) for it in (k, v))
        distance = np.subtract.outer(np.arange(count), np.arange(count))
        window = self.setting("attention.sliding_window") if windowed else count
        scores = np.einsum("ihd,jhd->hij", q, k) / np.sqrt(size)
        shares = softmax(np.where((distance >= 0) & (distance < window), scores, -np.inf))
        attended = np.einsum("hij,jhd->ihd", shares, v) * sigmoid(gate)
        return self.project(attended.reshape(count, -1), f"{blk}.attn_output")

    def delta_net(self, x: Array, blk: str) -> Array:
        size, key_heads = self.setting("ssm.state_size"), self.setting("ssm.group_count")
        taps, count = self.tensors[f"{blk}.ssm_conv1d"].T, len(x)
        u = np.pad(self.project(x, f"{blk}.attn_qkv"), ((len(taps) - 1, 0), (0, 0)))
        mixed = silu(np.sum([tap * u[j : j + count] for j, tap in enumerate(taps)], axis=0))
        q, k, v = np.split(mixed.reshape(count, -1, size), [key_heads, 2 * key_heads], axis=1)
        q, k = (it / np.sqrt((it * it).sum(-1, keepdims=True) + self.epsilon) for it in (q, k))
        q, k = (np.tile(it, (1, v.shape[1] // key_heads, 1)) for it in (q, k))
        beta = sigmoid(self.project(x, f"{blk}.ssm_beta"))
        alpha = self.project(x, f"{blk}.ssm_alpha") + self.tensors[f"{blk}.ssm_dt.bias"]
        decay = np.exp(self.tensors[f"{blk}.ssm_a"] * np.logaddexp(0, alpha))
        state, read = np.zeros((v.shape[1], size, size)), np.zeros_like(v)
        for t in range(count):
            state *= decay[t, :, None, None]
            delta = beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
            state += np.einsum("hk,hv->hkv", k[t], delta)
            read[t] = np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(size)
        y = self.norm(read, f"{blk}.ssm_norm").reshape(count, -1)
        return self.project(y * silu(self.project(x, f"{blk}.attn_gate")), f"{blk}.ssm_out")

    def swiglu(self, x: Array, layer: int, suffix: str, expert: int | None = None) -> Array:
        stacks = (self.tensors[f"blk.{layer}.ffn_{it}{suffix}"] for it in ("gate", "up", "down"))
        gate, up, down = (it if expert is None else it[expert] for it in stacks)
        key = "swiglu_clamp_shexp" if expert is None else "swiglu_clamp_exp"
        limit = self.setting(key, layer) or np.inf
        activated = np.minimum(silu(x @ gate.T), limit) * np.clip(x @ up.T, -limit, limit)
        return np.asarray(activated @ down.T)

    def feed_forward(self, x: Array, layer: int) -> Array:
        blk = f"blk.{layer}"
        if f"{blk}.ffn_gate_inp" not in self.tensors:
            return self.swiglu(x, layer, "")
        out = self.swiglu(x, layer, "_shexp")
        if not self.is_step:
            out *= sigmoid(self.project(x, f"{blk}.ffn_gate_inp_shexp"))
        logits = self.project(x, f"{blk}.ffn_gate_inp")
        for t, scores in enumerate(sigmoid(logits) if self.is_step else softmax(logits)):
            ranks = scores + self.tensors.get(f"{blk}.exp_probs_b.bias", 0)
            chosen = np.argsort(-ranks)[: self.setting("expert_used_count")]
            scale = self.setting("expert_weights_scale", default=1.0) / scores[chosen].sum()
            for expert in chosen:
                out[t] += scale * scores[expert] * self.swiglu(x[t], layer, "_exps", expert)
        return out

    def layer(self, x: Array, layer: int) -> Array:
        blk = f"blk.{layer}"
        normed, recurrent = self.norm(x, f"{blk}.attn_norm"), f"{blk}.ssm_a" in self.tensors
        x = x + (self.delta_net(normed, blk) if recurrent else self.attention(normed, layer))
        norm = self.first_of(f"{blk}.ffn_norm", f"{blk}.post_attention_norm")
        return x + self.feed_forward(self.norm(x, norm), layer)

    def draft_logits(self, held: list[int], drafted: list[int]) -> Array:
        x = self.tensors["token_embd"][held]
        for layer in range(self.layers):
            x = self.layer(x, layer)
        before = [np.zeros_like(x[0]), *(x if self.is_step else self.norm(x, "output_norm"))]
        logits = []
        for step in range(len(drafted)):
            layer = self.layers + step % self.blocks
            nextn = f"blk.{layer}.nextn"
            table = self.tensors[self.first_of(f"{nextn}.embed_tokens", "token_embd")]
            embedded = self.norm(table[held + drafted[: step + 1]], f"{nextn}.enorm")
            joined = np.hstack([embedded, self.norm(np.array(before), f"{nextn}.hnorm")])
            x = self.layer(self.project(joined, f"{nextn}.eh_proj"), layer)[-1]
            normed = self.norm(x, self.first_of(f"{nextn}.shared_head_norm", "output_norm"))
            head = self.first_of(f"{nextn}.shared_head_head", "output", "token_embd")
            logits.append(self.project(normed, head))
            before.append(x if self.is_step else normed)
        return np.array(logits)


if __name__ == "__main__":
    held_tokens, drafted_tokens = ([int(it) for it in arg.split(",")] for arg in sys.argv[2:4])
    result = Model(sys.argv[1]).draft_logits(held_tokens, drafted_tokens)
    sys.stdout.buffer.write(result.astype("<f4").tobytes())
