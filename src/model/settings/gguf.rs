//! Settings from GGUF metadata, where each key starts with the architecture's name.

use super::{
    AttentionSettings, DeltaNetSizes, ExpertSettings, Layer, Mixer, Scales, Settings, Source,
    clamp_of, is_recurrent, refuse_all,
};
use crate::checkpoint::GgufMetadata;
use crate::error::{Error, Result};
use crate::model::Scoring;
use crate::model::rope::{self, Blend, Divisors, RopeSettings, Scaling};

/// Such keys mark weights that were rotated, and need their activations rotated too.
const ROTATION_KEYS: &str = "prism.hadamard.";

impl Settings {
    /// Reads up to `drafts` of the blocks that draft further tokens.
    pub fn from_gguf(metadata: &GgufMetadata, architecture: &str, drafts: usize) -> Result<Self> {
        let keys = Keys {
            metadata,
            architecture,
        };
        let hidden = keys.required_size("embedding_length")?;
        let context = keys.required_size("context_length")?;
        let head_size = match keys.size("attention.key_length")? {
            Some(size) => size,
            None => hidden / keys.most_heads()?,
        };
        let trunk = keys.trunk_layers()?;
        let drafts = drafts.min(keys.layer_count("block_count")? - trunk);
        let layers = (0..trunk + drafts).map(|layer| keys.layer(layer, head_size, context));
        let layers: Result<Vec<Layer>> = layers.collect();
        let failure = layers.as_ref().err().map(|it| Error::Model(it.to_string()));
        refuse_all([keys.refuse_unsupported(head_size).err(), failure])?;
        let layers = layers?;
        let dense_width = layers[0].dense_width;
        Ok(Self {
            converted: true,
            layers,
            drafts,
            hidden,
            context,
            epsilon: keys.required_number("attention.layer_norm_rms_epsilon")? as f32,
            head_size,
            experts: keys.experts(dense_width)?,
            shared_expert_width: (keys.size("expert_shared_feed_forward_length")?)
                .or(dense_width.filter(|_| architecture == "qwen35moe")),
            scales: Scales {
                embedding: keys.scale("embedding_scale")?,
                attention: keys.scale("attention.scale")?,
                residual: keys.scale("residual_scale")?,
                logit_divisor: keys.scale("logit_scale")?,
            },
            may_tie_head: architecture != "step35",
        })
    }
}

struct Keys<'a> {
    metadata: &'a GgufMetadata,
    architecture: &'a str,
}

impl Source for Keys<'_> {
    /// An array of equal values serves too.
    fn integer(&self, key: &str) -> Result<Option<i64>> {
        let values = self.metadata.integers(&self.show(key))?.unwrap_or_default();
        if values.iter().any(|&value| value != values[0]) {
            return Err(self.unsupported(key, "not the same in all layers", "equal layers"));
        }
        Ok(values.first().copied())
    }

    fn float(&self, key: &str) -> Result<Option<f64>> {
        self.metadata.float(&self.show(key))
    }

    fn show(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}

impl Keys<'_> {
    fn refuse_unsupported(&self, head_size: usize) -> Result<()> {
        let key = "attention.value_length";
        let values = (self.size(key)?.filter(|&size| size != head_size))
            .map(|size| self.unsupported(key, size, &format!("the keys' length, {head_size}")));
        let key = "expert_group_count";
        let groups = (self.size(key)?.filter(|&groups| groups > 1))
            .map(|groups| self.unsupported(key, groups, "routing without groups"));
        let rotation = (self.metadata.keys())
            .find(|key| key.starts_with(ROTATION_KEYS))
            .map(|key| format!("{key} marks rotated weights; kgen supports only plain ones"));
        refuse_all([values, groups, rotation.map(Error::Model)])
    }

    /// Blocks that draft further tokens follow the trunk, and never affect its logits.
    fn trunk_layers(&self) -> Result<usize> {
        let key = "nextn_predict_layers";
        let blocks = self.layer_count("block_count")?;
        match self.size(key)?.unwrap_or(0) {
            drafts if drafts < blocks => Ok(blocks - drafts),
            drafts => Err(self.error(key, &format!("is {drafts}, of only {blocks} blocks"))),
        }
    }

    fn most_heads(&self) -> Result<usize> {
        let key = "attention.head_count";
        let counts = self.metadata.integers(&self.show(key))?.unwrap_or_default();
        (self.as_size(key, counts.iter().max().copied())?)
            .ok_or_else(|| self.error(key, "is missing or 0"))
    }

    /// One value serves all layers.
    fn pick<T: Copy>(&self, key: &str, values: Option<&[T]>, layer: usize) -> Result<Option<T>> {
        match values {
            None => Ok(None),
            Some(&[value]) => Ok(Some(value)),
            Some(values) => {
                (values.get(layer).copied().map(Some)).ok_or_else(|| self.too_short(key, layer))
            }
        }
    }

    fn integer_at(&self, key: &str, layer: usize) -> Result<Option<i64>> {
        self.pick(key, self.metadata.integers(&self.show(key))?, layer)
    }

    fn size_at(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        self.as_size(key, self.integer_at(key, layer)?)
    }

    fn flag_at(&self, key: &str, layer: usize) -> Result<Option<bool>> {
        self.pick(key, self.metadata.flags(&self.show(key))?.as_deref(), layer)
    }

    fn clamp_at(&self, key: &str, layer: usize) -> Result<Option<f32>> {
        Ok(clamp_of(match self.metadata.floats(&self.show(key)) {
            Ok(limits) => self.pick(key, limits, layer)?,
            Err(_) => self.number(key)?,
        }))
    }

    fn layer(&self, layer: usize, head_size: usize, context: usize) -> Result<Layer> {
        let is_hybrid = self.architecture.starts_with("qwen35") && layer < self.trunk_layers()?;
        let mixer = if is_hybrid && self.is_recurrent(layer)? {
            Mixer::DeltaNet(self.delta_net()?)
        } else {
            Mixer::Attention(self.attention(layer, head_size, context)?)
        };
        Ok(Layer {
            mixer,
            dense_width: self.size_at("feed_forward_length", layer)?,
            dense_clamp: self.clamp_at("swiglu_clamp_shexp", layer)?,
            expert_clamp: self.clamp_at("swiglu_clamp_exp", layer)?,
        })
    }

    /// Some writers mark recurrent layers only by giving them no KV heads.
    fn is_recurrent(&self, layer: usize) -> Result<bool> {
        let key = "attention.head_count_kv";
        let kv_heads = self.metadata.integers(&self.show(key))?.unwrap_or_default();
        Ok(match self.flag_at("attention.recurrent_layers", layer)? {
            Some(flag) => flag,
            None if kv_heads.contains(&0) => self.integer_at(key, layer)? == Some(0),
            None => is_recurrent(layer, self.size("full_attention_interval")?),
        })
    }

    fn delta_net(&self) -> Result<DeltaNetSizes> {
        let sizes = DeltaNetSizes {
            key_heads: self.required_size("ssm.group_count")?,
            value_heads: self.required_size("ssm.time_step_rank")?,
            head_size: self.required_size("ssm.state_size")?,
            taps: self.required_size("ssm.conv_kernel")?,
        };
        let (key, width) = ("ssm.inner_size", sizes.value_heads * sizes.head_size);
        match self.required_size(key)? {
            size if size == width => Ok(sizes),
            size => {
                Err(self.unsupported(key, size, &format!("square states, which make it {width}")))
            }
        }
    }

    fn attention(
        &self,
        layer: usize,
        head_size: usize,
        context: usize,
    ) -> Result<AttentionSettings> {
        let lacks = |key| self.error(key, &format!("is missing or 0 for layer {layer}"));
        let key = "attention.head_count";
        let heads = self.size_at(key, layer)?.ok_or_else(|| lacks(key))?;
        let key = "attention.head_count_kv";
        let kv_heads = match self.integer_at(key, layer)? {
            None => heads,
            count => self.as_size(key, count)?.ok_or_else(|| lacks(key))?,
        };
        let (mut rope, mut window) = (self.rope(head_size, context)?, None);
        if self.architecture == "step35" {
            let key = "attention.sliding_window_pattern";
            if self
                .flag_at(key, layer)?
                .ok_or_else(|| self.error(key, "is missing"))?
            {
                window = Some(self.required_size("attention.sliding_window")?);
                rope = self.windowed_rope(rope.rotated)?;
            } else {
                rope.rotated /= 2;
            }
        }
        Ok(AttentionSettings {
            heads,
            kv_heads,
            window,
            rope,
        })
    }

    fn experts(&self, dense_width: Option<usize>) -> Result<Option<ExpertSettings>> {
        let Some(count) = self.size("expert_count")? else {
            return Ok(None);
        };
        let used = self.required_size("expert_used_count")?;
        // In Qwen's files `feed_forward_length` spans all the experts in use; in others, one.
        let default_width = match self.architecture {
            "qwen3moe" | "qwen35moe" => dense_width.map(|width| width.div_ceil(used)),
            "step35" => None,
            _ => dense_width,
        };
        let key = "expert_feed_forward_length";
        let width = (self.size(key)?.or(default_width))
            .ok_or_else(|| self.error(key, "is missing or 0"))?;
        let mut experts = ExpertSettings {
            count,
            used,
            width,
            scoring: Scoring::Softmax,
            normalise: true,
            scale: 1.0,
        };
        if self.architecture == "step35" {
            let key = "expert_gating_func";
            experts.scoring = match self.integer(key)? {
                Some(1) => Scoring::Softmax,
                None | Some(0 | 2) => Scoring::Sigmoid,
                Some(other) => {
                    return Err(self.unsupported(key, other, "1 (softmax) and 2 (sigmoid)"));
                }
            };
            experts.normalise =
                self.metadata.boolean(&self.show("expert_weights_norm"))? == Some(true);
            experts.scale = self.scale("expert_weights_scale")?.unwrap_or(1.0);
        }
        Ok(Some(experts))
    }

    fn rope(&self, head_size: usize, context: usize) -> Result<RopeSettings> {
        let factor = (self.scale("rope.scaling.factor")?).or(self.scale("rope.scale_linear")?);
        let factor = factor.map_or(1.0, f64::from);
        let original = self
            .size("rope.scaling.original_context_length")?
            .unwrap_or(context);
        let mut rope = RopeSettings {
            rotated: self.size("rope.dimension_count")?.unwrap_or(head_size),
            base: self.number("rope.freq_base")?.unwrap_or(rope::DEFAULT_BASE),
            scaling: Scaling::Linear { factor },
            magnitude: self.magnitude()?,
            divisors: Divisors::InTensor,
            sections: self.sections()?,
        };
        let key = "rope.scaling.type";
        match self.metadata.string(&self.show(key))?.unwrap_or("linear") {
            "none" => rope.scaling = Scaling::None,
            "linear" => {}
            "longrope" => {
                rope.divisors = Divisors::ByContext {
                    original,
                    listed: None,
                }
            }
            "yarn" => {
                rope.magnitude *= rope::yarn_magnitude(factor, 1.0);
                let blend = Blend {
                    factor,
                    original_context: original as f64,
                    fast_turns: rope::YARN_FAST_TURNS,
                    slow_turns: rope::YARN_SLOW_TURNS,
                };
                let whole_pairs = true;
                rope.scaling = Scaling::Yarn { blend, whole_pairs };
            }
            other => return Err(self.unsupported(key, other, "none, linear, yarn and longrope")),
        }
        // Granite's files use this key to say that a model has no RoPE.
        let finetuned = self
            .metadata
            .boolean(&self.show("rope.scaling.finetuned"))?;
        if self.architecture == "granite" && finetuned == Some(false) {
            (rope.scaling, rope.magnitude) = (Scaling::Still, 1.0);
        }
        Ok(rope)
    }

    fn windowed_rope(&self, rotated: usize) -> Result<RopeSettings> {
        Ok(RopeSettings {
            rotated: self.size("rope.dimension_count_swa")?.unwrap_or(rotated),
            base: self
                .number("rope.freq_base_swa")?
                .unwrap_or(rope::DEFAULT_BASE),
            scaling: Scaling::None,
            magnitude: self.magnitude()?,
            divisors: Divisors::None,
            sections: None,
        })
    }

    fn magnitude(&self) -> Result<f64> {
        Ok(self.number("rope.scaling.attn_factor")?.unwrap_or(1.0))
    }

    /// Some writers leave out the fourth.
    fn sections(&self) -> Result<Option<[usize; 4]>> {
        let key = "rope.dimension_sections";
        let Some(listed) = self.metadata.integers(&self.show(key))? else {
            return Ok(None);
        };
        let mut sections = [0; 4];
        for (section, &size) in sections.iter_mut().zip(listed) {
            *section = self.as_size(key, Some(size))?.unwrap_or(0);
        }
        if !(3..=4).contains(&listed.len()) || sections == [0; 4] {
            return Err(self.error(key, "must have three or four sizes, not all 0"));
        }
        Ok(Some(sections))
    }
}
