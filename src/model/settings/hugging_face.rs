//! Settings from `config.json`, as transformers 4 and 5 write it.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    AttentionSettings, DeltaNetSizes, ExpertSettings, Layer, Mixer, Scales, Settings, Source,
    clamp_of, is_recurrent, refuse_all,
};
use crate::error::Result;
use crate::model::Scoring;
use crate::model::rope::{self, Blend, Divisors, RopeSettings, Scaling};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
const LINEAR: &str = "linear_attention";

impl Settings {
    /// `architecture` is its name in GGUF. Reads up to `drafts` blocks that draft further tokens.
    pub fn from_config(whole: &Value, architecture: &str, drafts: usize) -> Result<Self> {
        // Models that also see images keep their language model's settings apart.
        let config = Config(
            whole
                .get("text_config")
                .filter(|it| it.is_object())
                .unwrap_or(whole),
        );
        Config(whole).refuse_unsupported()?;
        config.refuse_unsupported()?;
        let hidden = config.required_size("hidden_size")?;
        let context = config.required_size("max_position_embeddings")?;
        let heads = config.required_size("num_attention_heads")?;
        let head_size = config.size("head_dim")?.unwrap_or(hidden / heads);
        let trunk = config.layer_count("num_hidden_layers")?;
        let drafts = match drafts {
            0 => 0,
            most => (config.first_size(&["mtp_num_hidden_layers", "num_nextn_predict_layers"])?)
                .map_or(0, |count| count.min(most)),
        };
        let model = Model {
            trunk,
            config,
            architecture,
            heads,
            head_size,
            context,
        };
        let layers = (0..trunk + drafts).map(|layer| model.layer(layer));
        let (default_epsilon, attention_scale) = match architecture {
            "step35" => (
                1e-5,
                config
                    .scale("query_pre_attn_scalar")?
                    .map(|it| it.powf(-0.5)),
            ),
            _ => (1e-6, config.scale("attention_multiplier")?.or(Some(1.0))),
        };
        let key = "tie_word_embeddings";
        let tied = whole.get(key).unwrap_or(&config.0[key]);
        Ok(Self {
            converted: false,
            layers: layers.collect::<Result<_>>()?,
            drafts,
            hidden,
            context,
            epsilon: config.number("rms_norm_eps")?.unwrap_or(default_epsilon) as f32,
            head_size,
            experts: model.experts()?,
            shared_expert_width: config.first_size(&[
                "shared_intermediate_size",
                "shared_expert_intermediate_size",
                "share_expert_dim",
                "share_expert_dims",
            ])?,
            scales: Scales {
                embedding: config.scale("embedding_multiplier")?,
                attention: attention_scale,
                residual: config.scale("residual_multiplier")?,
                logit_divisor: config.scale("logits_scaling")?.or(Some(1.0)),
            },
            // Some versions leave the key out when it is true.
            may_tie_head: *tied != false,
        })
    }
}

/// A language model's config, with what all its layers need.
struct Model<'a> {
    config: Config<'a>,
    architecture: &'a str,
    /// The layers before the draft blocks.
    trunk: usize,
    heads: usize,
    head_size: usize,
    context: usize,
}

impl Model<'_> {
    fn layer(&self, layer: usize) -> Result<Layer> {
        let config = self.config;
        let mixer = match self.layer_type(layer)? {
            LINEAR => Mixer::DeltaNet(config.delta_net()?),
            kind @ (FULL | SLIDING) => Mixer::Attention(self.attention(layer, kind)?),
            other => {
                let supported = format!("{FULL}, {SLIDING} and {LINEAR}");
                return Err(config.unsupported("layer_types", other, &supported));
            }
        };
        Ok(Layer {
            mixer,
            dense_width: config.size("intermediate_size")?,
            dense_clamp: clamp_of(config.number_at("swiglu_limits_shared", layer)?),
            expert_clamp: clamp_of(config.number_at("swiglu_limits", layer)?),
        })
    }

    fn layer_type(&self, layer: usize) -> Result<&str> {
        let (config, key) = (self.config, "layer_types");
        if layer >= self.trunk && self.architecture.starts_with("qwen35") {
            return Ok(FULL);
        }
        if !config.0[key].is_null() {
            return config.0[key][layer]
                .as_str()
                .ok_or_else(|| config.too_short(key, layer));
        }
        let interval = config.size("full_attention_interval")?;
        Ok(match self.architecture {
            "qwen35" | "qwen35moe" if is_recurrent(layer, interval) => LINEAR,
            "llama"
                if config.0["model_type"] == "mixtral" && !config.0["sliding_window"].is_null() =>
            {
                SLIDING
            }
            _ => FULL,
        })
    }

    fn attention(&self, layer: usize, kind: &str) -> Result<AttentionSettings> {
        let config = self.config;
        let (mut heads, mut window) = (self.heads, None);
        if kind == SLIDING {
            let older = Config(&config.0["attention_other_setting"]).size("num_attention_heads")?;
            heads = config
                .size("num_sliding_attention_heads")?
                .or(older)
                .unwrap_or(heads);
            window = Some(config.required_size("sliding_window")?);
        }
        let kv_heads = config.first_size(&["num_key_value_heads", "num_attention_groups"])?;
        Ok(AttentionSettings {
            heads,
            kv_heads: kv_heads.unwrap_or(heads),
            window,
            rope: self.rope(layer, kind)?,
        })
    }

    fn experts(&self) -> Result<Option<ExpertSettings>> {
        let config = self.config;
        let counts = [
            "n_routed_experts",
            "moe_num_experts",
            "num_experts",
            "num_local_experts",
        ];
        let Some(count) = config.first_size(&counts)? else {
            return Ok(None);
        };
        let size = |usual, other| {
            config
                .size(other)?
                .map_or_else(|| config.required_size(usual), Ok)
        };
        Ok(Some(ExpertSettings {
            count,
            used: size("num_experts_per_tok", "moe_top_k")?,
            width: size("intermediate_size", "moe_intermediate_size")?,
            scoring: if self.architecture == "step35" {
                Scoring::Sigmoid
            } else {
                Scoring::Softmax
            },
            normalise: self.architecture != "qwen3moe" || config.0["norm_topk_prob"] == true,
            scale: config.scale("moe_router_scaling_factor")?.unwrap_or(1.0),
        }))
    }

    /// Version 5 gathers in `rope_parameters`, perhaps for each kind of layer, what version 4 has
    /// in `rope_scaling` and at the top.
    fn rope(&self, layer: usize, kind: &str) -> Result<RopeSettings> {
        let config = self.config;
        let gathered = &config.0["rope_parameters"];
        let gathered = Config(gathered.get(kind).unwrap_or(gathered));
        let parameters = match &config.0["rope_scaling"] {
            Value::Null => gathered,
            _ if self.architecture == "step35" && kind == SLIDING => gathered,
            scaling => Config(scaling),
        };
        let anywhere = |key| -> Result<_> {
            Ok(parameters
                .number(key)?
                .or(gathered.number(key)?)
                .or(config.number_at(key, layer)?))
        };
        let share = config
            .number_at("partial_rotary_factors", layer)?
            .or(anywhere("partial_rotary_factor")?);
        let usual_share = if self.architecture.starts_with("qwen35") {
            0.25
        } else {
            1.0
        };
        let mut rope = RopeSettings {
            rotated: (self.head_size as f64 * share.unwrap_or(usual_share)) as usize,
            base: anywhere("rope_theta")?.unwrap_or(rope::DEFAULT_BASE),
            scaling: Scaling::None,
            magnitude: 1.0,
            divisors: Divisors::None,
            sections: None,
        };
        let context = self.context as f64;
        let original = anywhere("original_max_position_embeddings")?.unwrap_or(context);
        parameters.scale_rope(&mut rope, original, context)?;
        Ok(rope)
    }
}

/// The whole of `config.json`, or an object within it.
#[derive(Clone, Copy)]
struct Config<'a>(&'a Value);

impl Source for Config<'_> {
    fn integer(&self, key: &str) -> Result<Option<i64>> {
        self.get(key, "an integer", Value::as_i64)
    }

    fn float(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number", Value::as_f64)
    }

    fn show(&self, key: &str) -> String {
        format!("{key} in config.json")
    }
}

impl Config<'_> {
    fn get<T>(&self, key: &str, kind: &str, read: fn(&Value) -> Option<T>) -> Result<Option<T>> {
        match &self.0[key] {
            Value::Null => Ok(None),
            value => (read(value).map(Some))
                .ok_or_else(|| self.error(key, &format!("is {value}, expected {kind}"))),
        }
    }

    /// The size under the first of these spellings that has one.
    fn first_size(&self, keys: &[&str]) -> Result<Option<usize>> {
        keys.iter()
            .find_map(|key| self.size(key).transpose())
            .transpose()
    }

    /// One number for all layers, or a list with one for each.
    fn number_at(&self, key: &str, layer: usize) -> Result<Option<f64>> {
        match self.0[key].as_array().map(|list| list.get(layer)) {
            None => self.number(key),
            Some(None) => Err(self.too_short(key, layer)),
            Some(Some(entry)) => Config(&json!({ key: entry })).number(key),
        }
    }

    fn refuse_unsupported(&self) -> Result<()> {
        let expected = [
            ("hidden_act", json!("silu")),
            ("attn_output_gate", json!(true)),
            ("moe_router_activation", json!("sigmoid")),
            ("norm_expert_weight", json!(true)),
            ("use_sliding_window", json!(false)),
            ("decoder_sparse_step", json!(1)),
            ("mlp_only_layers", json!([])),
        ];
        // Step's configs name another activation, which their models do not use.
        let applies = |key: &str| key != "hidden_act" || self.0["model_type"] != "step3p5";
        let expected = expected.into_iter().filter(|(key, _)| applies(key));
        refuse_all(expected.map(|(key, value)| self.expect(key, value).err()))
    }

    /// Refuses any value but `supported`, which an absent key stands for.
    fn expect(&self, key: &str, supported: Value) -> Result<()> {
        match &self.0[key] {
            found if found.is_null() || *found == supported => Ok(()),
            found => Err(self.unsupported(key, found, &supported.to_string())),
        }
    }

    fn delta_net(&self) -> Result<DeltaNetSizes> {
        let head_size = self.required_size("linear_key_head_dim")?;
        self.expect("linear_value_head_dim", json!(head_size))?;
        Ok(DeltaNetSizes {
            key_heads: self.required_size("linear_num_key_heads")?,
            value_heads: self.required_size("linear_num_value_heads")?,
            head_size,
            taps: self.required_size("linear_conv_kernel_dim")?,
        })
    }

    fn scale_rope(
        &self,
        rope: &mut RopeSettings,
        original_context: f64,
        context: f64,
    ) -> Result<()> {
        let kind = self.0["rope_type"].as_str().or(self.0["type"].as_str());
        match kind.unwrap_or("default") {
            "default" => {}
            "linear" => {
                rope.scaling = Scaling::Linear {
                    factor: self.required_number("factor")?,
                }
            }
            "llama3" => {
                rope.scaling = Scaling::Llama3(Blend {
                    factor: self.required_number("factor")?,
                    original_context,
                    fast_turns: self.required_number("high_freq_factor")?,
                    slow_turns: self.required_number("low_freq_factor")?,
                })
            }
            "yarn" => (rope.scaling, rope.magnitude) = self.yarn(original_context, context)?,
            "longrope" => {
                let factor = self.number("factor")?.unwrap_or(context / original_context);
                let usual = (1.0 + factor.max(1.0).log(original_context)).sqrt();
                rope.magnitude = self.number("attention_factor")?.unwrap_or(usual);
                let list = |key| self.numbers(key, rope.rotated / 2);
                rope.divisors = Divisors::ByContext {
                    original: original_context as usize,
                    listed: Some([list("short_factor")?, list("long_factor")?]),
                };
            }
            other => {
                let supported = "default, linear, llama3, yarn and longrope";
                return Err(self.unsupported("rope_type", other, supported));
            }
        }
        Ok(())
    }

    fn numbers(&self, key: &str, length: usize) -> Result<Arc<[f32]>> {
        let list = self.0[key].as_array().filter(|list| list.len() == length);
        list.and_then(|list| list.iter().map(|it| Some(it.as_f64()? as f32)).collect())
            .ok_or_else(|| self.error(key, &format!("must be a list of {length} numbers")))
    }

    fn yarn(&self, original_context: f64, context: f64) -> Result<(Scaling, f64)> {
        let factor = self.number("factor")?.unwrap_or(context / original_context);
        let magnitude = |strength: f32| rope::yarn_magnitude(factor, strength.into());
        let usual = match (self.scale("mscale")?, self.scale("mscale_all_dim")?) {
            (Some(rotated), Some(all)) => magnitude(rotated) / magnitude(all),
            _ => magnitude(1.0),
        };
        let blend = Blend {
            factor,
            original_context,
            fast_turns: self.number("beta_fast")?.unwrap_or(rope::YARN_FAST_TURNS),
            slow_turns: self.number("beta_slow")?.unwrap_or(rope::YARN_SLOW_TURNS),
        };
        let whole_pairs = self.0["truncate"] != false;
        let magnitude = self.number("attention_factor")?.unwrap_or(usual);
        Ok((Scaling::Yarn { blend, whole_pairs }, magnitude))
    }
}
