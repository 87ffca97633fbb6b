//! The architectures that kgen runs. A new one is a function and a row of the table.

use super::builder::{Builder, Handed, Heads, OutputGate, SharedExpert};
use super::settings::{Mixer, Settings};
use super::{Graph, RopeStyle, names};
use crate::checkpoint::GgufMetadata;
use crate::error::{Error, Result};

pub struct Architecture {
    /// Its `general.architecture`.
    pub gguf_name: &'static str,
    /// Its values of `model_type` in `config.json`.
    model_types: &'static [&'static str],
    pub build: fn(Builder, &Settings) -> Result<Graph>,
}

static ARCHITECTURES: &[Architecture] = &[
    Architecture {
        gguf_name: "llama",
        model_types: &["llama", "mixtral"],
        build: llama,
    },
    Architecture {
        gguf_name: "granite",
        model_types: &["granite"],
        build: granite,
    },
    Architecture {
        gguf_name: "granitemoe",
        model_types: &["granitemoe", "granitemoeshared"],
        build: granite,
    },
    Architecture {
        gguf_name: "qwen2",
        model_types: &["qwen2"],
        build: qwen2,
    },
    Architecture {
        gguf_name: "qwen3",
        model_types: &["qwen3"],
        build: qwen3,
    },
    Architecture {
        gguf_name: "qwen3moe",
        model_types: &["qwen3_moe"],
        build: qwen3,
    },
    Architecture {
        gguf_name: "qwen35",
        model_types: &["qwen3_5", "qwen3_5_text"],
        build: qwen35,
    },
    Architecture {
        gguf_name: "qwen35moe",
        model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
        build: qwen35,
    },
    Architecture {
        gguf_name: "step35",
        model_types: &["step3p5", "step3p7"],
        build: step35,
    },
];

const PLAIN_HEADS: Heads = Heads {
    rope_style: RopeStyle::Halves,
    normed: false,
    score_scale: None,
    gate: OutputGate::None,
};

fn llama(model: Builder, settings: &Settings) -> Result<Graph> {
    uniform(model, settings, llama_heads(settings))
}

fn qwen2(model: Builder, settings: &Settings) -> Result<Graph> {
    uniform(model, settings, PLAIN_HEADS)
}

fn qwen3(model: Builder, settings: &Settings) -> Result<Graph> {
    let heads = Heads {
        normed: true,
        ..PLAIN_HEADS
    };
    uniform(model, settings, heads)
}

fn granite(mut model: Builder, settings: &Settings) -> Result<Graph> {
    let scales = &settings.scales;
    let heads = Heads {
        score_scale: scales.attention,
        ..llama_heads(settings)
    };
    model.embed(scales.embedding.unwrap_or(1.0));
    model.residual_scale = scales.residual.unwrap_or(1.0);
    for layer in settings.trunk() {
        model.add_attention(layer, heads)?;
        model.add_feed_forward(layer, SharedExpert::Optional)?;
    }
    let missing = || Error::Model("the logit scale is missing or 0".into());
    model.finish(1.0 / scales.logit_divisor.ok_or_else(missing)?)
}

fn qwen35(mut model: Builder, settings: &Settings) -> Result<Graph> {
    let heads = Heads {
        normed: true,
        gate: OutputGate::InQuery,
        ..PLAIN_HEADS
    };
    let layer = |model: &mut Builder, layer: usize| {
        match settings.layers[layer].mixer {
            Mixer::Attention(_) => model.add_attention(layer, heads)?,
            Mixer::DeltaNet(sizes) => model.add_delta_net(layer, sizes)?,
        }
        model.add_feed_forward(layer, SharedExpert::Gated)
    };
    model.centre_norms();
    model.embed(1.0);
    settings.trunk().try_for_each(|it| layer(&mut model, it))?;
    model.finish_with_drafts(Handed::AfterHeadNorm, layer)
}

fn step35(mut model: Builder, settings: &Settings) -> Result<Graph> {
    let layer = |model: &mut Builder, layer: usize| {
        let gated = model.has(&names::HEAD_GATE.at(layer));
        let heads = Heads {
            normed: model.has(&names::QUERY_NORM.at(layer)),
            score_scale: settings.scales.attention,
            gate: if gated {
                OutputGate::PerHead
            } else {
                OutputGate::None
            },
            ..PLAIN_HEADS
        };
        model.add_attention(layer, heads)?;
        if model.has(&names::ROUTER.at(layer)) {
            model.add_experts(layer, SharedExpert::Optional)
        } else {
            model.add_dense(layer)
        }
    };
    model.centre_norms();
    model.embed(1.0);
    settings.trunk().try_for_each(|it| layer(&mut model, it))?;
    model.finish_with_drafts(Handed::BeforeHeadNorm, layer)
}

/// Layers that are all alike, with no scales.
fn uniform(mut model: Builder, settings: &Settings, heads: Heads) -> Result<Graph> {
    model.embed(1.0);
    for layer in settings.trunk() {
        model.add_attention(layer, heads)?;
        model.add_feed_forward(layer, SharedExpert::None)?;
    }
    model.finish(1.0)
}

/// Llama and its descendants have their query and key rows reordered on the way to GGUF.
fn llama_heads(settings: &Settings) -> Heads {
    let rope_style = if settings.converted {
        RopeStyle::Adjacent
    } else {
        RopeStyle::Halves
    };
    Heads {
        rope_style,
        ..PLAIN_HEADS
    }
}

impl Architecture {
    pub fn of_gguf(metadata: &GgufMetadata) -> Result<&'static Self> {
        let key = "general.architecture";
        Self::find(key, metadata.string(key)?, |architecture| {
            std::slice::from_ref(&architecture.gguf_name)
        })
    }

    pub fn of_config(config: &serde_json::Value) -> Result<&'static Self> {
        let key = "model_type";
        Self::find(key, config[key].as_str(), |architecture| {
            architecture.model_types
        })
    }

    fn find(key: &str, name: Option<&str>, names: fn(&Self) -> &[&str]) -> Result<&'static Self> {
        let name = name.ok_or_else(|| Error::Model(format!("{key} is missing")))?;
        let found = ARCHITECTURES.iter().find(|it| names(it).contains(&name));
        found.ok_or_else(|| {
            let known: Vec<&str> = ARCHITECTURES.iter().flat_map(names).copied().collect();
            let known = known.join(", ");
            Error::Model(format!("unknown architecture {name}; kgen runs {known}"))
        })
    }
}
