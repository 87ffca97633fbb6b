//! The tiny models whose logits `tests/golden/tiny_models.py` records, under these names.

use serde_json::{Value, json};

use super::{Folder, Gguf, Kind, models};

pub fn architectures() -> [(&'static str, Gguf); 13] {
    [
        ("llama", models::llama()),
        ("llama_with_biases", models::llama_with_biases()),
        ("llama_moe", models::llama_moe()),
        ("granite", models::granite()),
        ("granite_moe", models::granite_moe()),
        ("qwen2", models::qwen2()),
        ("qwen3", models::qwen3()),
        ("qwen3_moe", models::qwen3_moe()),
        ("qwen35", models::qwen35()),
        ("qwen35_moe", models::qwen35_moe()),
        ("step35", models::step35()),
        ("gemma3", models::gemma3()),
        ("gpt_oss", models::gpt_oss()),
    ]
}

/// Llama with each kind of scaling. The folders have it under `rope_scaling`.
pub fn rope_scalings() -> [(&'static str, Gguf, Folder); 3] {
    let mut linear = models::llama();
    linear.set("llama.rope.scaling.factor", 4.0);
    let mut yarn = linear.clone();
    yarn.set("llama.rope.scaling.type", "yarn")
        .set("llama.rope.scaling.original_context_length", 128u32);
    let mut llama3 = models::llama();
    let divisor = |pair: i32| {
        let wavelength = std::f32::consts::TAU * 500f32.powf(pair as f32 / 32.0);
        let kept = ((128.0 / wavelength - 1.0) / 3.0).clamp(0.0, 1.0);
        1.0 / (kept + (1.0 - kept) / 4.0)
    };
    let divisors = (0..32).map(divisor).collect();
    llama3.add("rope_freqs.weight", Kind::F32, &[32], divisors);

    let folder = |mut scaling: Value| {
        scaling["factor"] = json!(4.0);
        scaling["original_max_position_embeddings"] = json!(128);
        let mut folder = Folder::of(&models::llama());
        folder.config["rope_scaling"] = scaling;
        folder
    };
    let bands = json!({"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0});
    [
        ("linear_rope", linear, folder(json!({"type": "linear"}))),
        ("yarn_rope", yarn, folder(json!({"rope_type": "yarn"}))),
        ("llama3_rope", llama3, folder(bands)),
    ]
}

pub fn with_mtp() -> [(&'static str, Gguf); 3] {
    [
        ("qwen35_mtp", models::qwen35_mtp()),
        ("qwen35_moe_mtp", models::qwen35_moe_mtp()),
        ("step35_mtp", models::step35_mtp()),
    ]
}
