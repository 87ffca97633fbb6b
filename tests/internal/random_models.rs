//! Random small model specs: fusion changes nothing, and every back end runs what it leaves.

use std::fmt::Write;

use fastrand::Rng;

use super::checkpoint::SPECS;
use super::models::on_both;
use super::rig::{Rig, options, shapes_to_draw};
use crate::backend::KvType;
use crate::backend::gpu::compare_with_cpu;
use crate::check::{check_fusion, check_model};
use crate::compile::fuse;
use crate::model;
use crate::ops::Graph;
use crate::spec::model::{FileKind, ModelFile};
use crate::tune::Effort;

/// Writes one spec. Every row stays near 1 in size, so that rounding is not magnified.
struct Writer {
    rng: Rng,
    hidden: usize,
    tensors: String,
}

impl Writer {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn tensor(&mut self, keys: String) -> String {
        let name = format!("t{}", self.tensors.lines().count());
        writeln!(self.tensors, "{name} = {{ {keys} }}").unwrap();
        name
    }

    fn vector(&mut self, length: usize) -> String {
        self.tensor(format!("vector = '{length}'"))
    }

    fn matrix(&mut self, dims: &[usize]) -> String {
        let dims = Vec::from_iter(dims.iter().map(usize::to_string)).join(", ");
        let has_bias = self.rng.u8(..5) == 0;
        self.tensor(format!("matrix = '{dims}', needs_bias = {has_bias}"))
    }

    fn project(&mut self, width: usize) -> String {
        format!("({} @ h)", self.matrix(&[self.hidden, width]))
    }

    /// It is finite wherever its operands are, and never constant.
    fn expression(&mut self, operands: &[&str]) -> String {
        let expression = match operands {
            [operand] => (*operand).to_owned(),
            _ => {
                let (left, right) = operands.split_at(self.rng.usize(1..operands.len()));
                let (a, b) = (self.expression(left), self.expression(right));
                match self.rng.u8(..7) {
                    0 => format!("({a} + {b})"),
                    1 => format!("({a} - {b})"),
                    2 => format!("({a} / (abs({b}) + 1))"),
                    3 => format!(
                        "({} * 0.5 + {}({a}, {b}))",
                        operands[0],
                        self.pick(&["min", "max"])
                    ),
                    _ => format!("({a} * {b})"),
                }
            }
        };
        let forms = [
            "#",
            "#",
            "#",
            "(-#)",
            "(0.75 * #)",
            "silu(#)",
            "tanh(#)",
            "(4 * sigmoid(#) - 2)",
            "clamp(#, -1.25, 1.5)",
            "log(abs(#) + 1)",
            "(sqrt(abs(#) + 1) - 1)",
            "(exp(min(#, 1)) - 1)",
        ];
        self.pick(&forms).replace('#', &expression)
    }

    /// Lines that end by assigning `y`, as do the other blocks.
    fn attention(&mut self) -> String {
        let (heads, kv_heads, size) = self.pick(&[(2, 1, 16), (6, 2, 16), (3, 3, 32), (2, 1, 48)]);
        let width = heads * size;
        let mut rest = match self.rng.bool() {
            true => format!(", rope(0.7 ** range({}))", self.pick(&[4, size / 2])),
            false => String::new(),
        };
        let gate = self.rng.u8(..5);
        let mut query = self.project(if gate == 0 { 2 * width } else { width });
        let [mut key, value] = [(); 2].map(|()| self.project(kv_heads * size));
        let [query_norm, key_norm] = [(); 2].map(|()| self.vector(size));
        match self.rng.u8(..3) {
            0 => write!(
                rest,
                ", query_norm={query_norm}, key_norm={key_norm}, epsilon=epsilon"
            )
            .unwrap(),
            1 => {
                (query, key) = (
                    format!("norm({query}, {query_norm})"),
                    format!("norm({key}, {key_norm})"),
                )
            }
            _ => {}
        }
        if self.rng.bool() {
            write!(rest, ", window={}", self.pick(&[3, 40])).unwrap();
        }
        if self.rng.bool() {
            write!(rest, ", sinks={}", self.vector(heads)).unwrap();
        }
        let mut after = String::new();
        match gate {
            0 => rest += ", gates_in_query=true",
            1 => write!(rest, ", gate={}", self.project(heads)).unwrap(),
            2 => after = format!(" * sigmoid({})", self.project(heads)),
            _ => {}
        }
        let output = self.matrix(&[width, self.hidden]);
        format!("y = {output} @ (attention({query}, {key}, {value}, {size}{rest}){after})")
    }

    fn dense(&mut self, width: usize) -> String {
        let mut operands =
            Vec::from_iter((0..self.pick(&[1, 2, 2, 3])).map(|_| self.project(width)));
        if self.rng.u8(..4) == 0 {
            let length = self.pick(&[width, 16]);
            operands.push(self.vector(length));
        }
        let inner = self.expression(&Vec::from_iter(operands.iter().map(String::as_str)));
        format!("({} @ {inner})", self.matrix(&[width, self.hidden]))
    }

    fn route(&mut self, count: usize) -> String {
        let bias = if self.rng.bool() {
            self.vector(count)
        } else {
            "none".into()
        };
        let (logits, used) = (self.project(count), self.rng.usize(1..4));
        let (scoring, normalise) = (self.pick(&["softmax", "sigmoid"]), self.rng.bool());
        let scale = self.pick(&[1.0, 1.5]);
        format!("route({logits}, {used}, '{scoring}', {bias}, {normalise}, {scale})")
    }

    fn routed(&mut self, route: &str, width: usize, count: usize) -> String {
        let products = Vec::from_iter((0..self.pick(&[1, 2, 2, 2])).map(|_| {
            format!(
                "experts({route}, {}, h)",
                self.matrix(&[self.hidden, width, count])
            )
        }));
        let inner = self.expression(&Vec::from_iter(products.iter().map(String::as_str)));
        let down = self.matrix(&[width, self.hidden, count]);
        format!("mix_experts({route}, {down}, {inner})")
    }

    fn experts(&mut self) -> String {
        let (width, count) = (self.pick(&[32, 96]), self.rng.usize(3..8));
        let (route, routed) = (self.route(count), self.routed("chosen", width, count));
        let shared_width = self.pick(&[width, width, 64]);
        let (shared, gate) = (self.dense(shared_width), self.project(1));
        let rest = match self.rng.u8(..6) {
            0 => format!("y = {routed}"),
            1 => format!("y = {routed} + {shared}"),
            2 => format!("x = x + {routed}\ny = {shared}"),
            3 => format!("gate = {gate}\nx = x + {routed}\ny = sigmoid(gate) * {shared}"),
            4 => format!("y = {routed} + {shared} * tanh({gate})"),
            _ => {
                let (other, second) = (self.route(count), self.routed("other", width, count));
                format!("other = {other}\ny = {second} + {routed}")
            }
        };
        format!("chosen = {route}\n{rest}")
    }

    /// Norms the stream, runs `block` on it, and adds the result in one of several ways.
    fn residual(&mut self, block: &str) -> String {
        let (before, result) = block.rsplit_once("y = ").unwrap();
        let [norm, vector] = [(); 2].map(|()| self.vector(self.hidden));
        let sum = match self.rng.u8(..8) {
            0 => format!("x + 0.5 * ({result})"),
            1 => format!("x + norm({result}, {vector})"),
            2 => format!("{vector} * x + sigmoid({}) * ({result})", self.project(1)),
            3 => format!(
                "x + {}",
                self.expression(&[&format!("({result})"), &vector])
            ),
            4 => format!("h + {result}"),
            _ => format!("x + {result}"),
        };
        format!("h = norm(x, {norm})\n{before}x = {sum}\n")
    }

    fn spec(seed: u64) -> String {
        let mut rng = Rng::with_seed(seed);
        let hidden = 32 * rng.usize(1..6);
        let mut writer = Self {
            rng,
            hidden,
            tensors: String::new(),
        };
        let mixer = match writer.rng.u8(..4) {
            0 => "y = recur(h)".into(),
            _ => writer.attention(),
        };
        let width = writer.pick(&[32, 96, 160]);
        let feed_forward = match writer.rng.bool() {
            true => writer.experts(),
            false => format!("y = {}", writer.dense(width)),
        };
        let layer = [mixer, feed_forward]
            .map(|block| writer.residual(&block))
            .concat();
        let embedding = writer.expression(&["(embed(token_embd) * sqrt(hidden))"]);
        let last = match writer.rng.u8(..3) {
            0 => writer.dense(width),
            _ => "h".into(),
        };
        let (logits, layers) = (writer.expression(&["(head @ h)"]), writer.rng.usize(1..3));
        let (vocabulary, tensors) = (writer.rng.usize(20..100), writer.tensors);
        format!(
            "version = 1\nname = 'drawn'\nsummary = 'Seed {seed}'\nextends = ['delta_net']\n\
             gguf.tiny = {{ embedding_length = {hidden}, block_count = {layers} }}\n\
             [math]\nembedding = '{embedding}'\n'layer(x)' = '''\n{layer}'''\n\
             'logits(x)' = '''\nh = norm(x, output_norm)\nh = {last}\n{logits}\n'''\n\
             [tensors]\ntoken_embd.matrix = 'hidden, {vocabulary}'\n{tensors}"
        )
    }
}

/// With its spec's text.
fn draw(seed: usize) -> (Graph, String) {
    let text = Writer::spec(seed as u64);
    let file = ModelFile::parse("drawn.toml", &text);
    let graph =
        file.and_then(|file| model::tiny(&file, FileKind::Gguf, false, &SPECS, seed as u64));
    (
        graph.unwrap_or_else(|fault| panic!("{fault} in\n{text}")),
        text,
    )
}

#[test]
fn fusion_changes_no_models_logits_on_the_cpu() {
    let (mut fused, mut unfused) = (0, 0);
    for seed in 0..shapes_to_draw(300) {
        let (graph, text) = draw(seed);
        check_fusion(&graph).unwrap_or_else(|fault| panic!("{fault} in\n{text}"));
        fused += fuse(&graph).nodes().count();
        unfused += graph.nodes().count();
    }
    assert!(3 * fused < 2 * unfused, "{fused} of {unfused} nodes remain");
}

fn models_agree_with_the_cpu(rig: &Rig, count: usize) {
    let (cache, options) = (tempfile::tempdir().unwrap(), options(Effort::Off));
    for seed in 0..shapes_to_draw(count) {
        let (graph, text) = draw(seed);
        let outcome = check_model(&rig.device, &mut rig.tuner(&options, cache.path()), &graph);
        outcome.unwrap_or_else(|fault| panic!("{fault} in\n{text}"));
    }
}

on_both! {
    fused_and_unfused: models_agree_with_the_cpu(8, 24);
}

fn family_agrees_on_an_adapter(name: &str) {
    let (rig, cache, options) = (
        Rig::adapter(),
        tempfile::tempdir().unwrap(),
        options(Effort::Off),
    );
    let file = SPECS.model_file(name).unwrap();
    let graph = model::tiny(file, FileKind::Gguf, false, &SPECS, 0).unwrap();
    let tuner = &mut rig.tuner(&options, cache.path());
    for it in compare_with_cpu(rig.device.clone(), tuner, graph, KvType::F16).unwrap() {
        assert!(it.error < 0.03, "{} is off by {}", it.step, it.error);
    }
}

#[test]
#[ignore = "needs a WebGPU adapter"]
fn a_dense_model_runs_through_wgsl_on_an_adapter() {
    family_agrees_on_an_adapter("gemma3");
}

#[test]
#[ignore = "needs a WebGPU adapter"]
fn a_recurrent_model_with_experts_runs_through_wgsl_on_an_adapter() {
    family_agrees_on_an_adapter("qwen35moe");
}
