//! `kgen quantize` and `kgen perplexity`, through the real binary, on tiny models.

mod support;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use support::{Folder, Gguf, HIDDEN, Kind, VOCABULARY, Value};
use tempfile::TempDir;

const THREE_BITS: &str = r#"
version = 1
name = "MY3"
summary = "3-bit codes around zero"
block = { values = 32, bytes = 14 }
scale = "d"
offset = "-3.5 * d"
code = { field = "q" }
fields.d = { type = "f16", per = 32, place = [{ byte = 0 }] }
fields.q = { type = "u3", per = 1, place = [{ byte = 2, bit = "3 * i" }] }
"#;

const TEXT: &str = "The quick brown fox jumps over the lazy dog, and then it runs home again.";
const EXPERT_STACK: &str = "blk.0.ffn_up_exps.weight";

/// A folder to run in, which holds a model as `tiny.gguf`, a text and a format's spec.
struct Workspace(TempDir);

impl Workspace {
    fn with(model: &Gguf) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        model.write(workspace.path("tiny.gguf"));
        fs::create_dir_all(workspace.path("mine/formats")).unwrap();
        workspace.write("mine/formats/my3.toml", THREE_BITS);
        workspace.write("text", TEXT);
        workspace
    }

    fn new() -> Self {
        Self::with(&support::granite_moe())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Checks the status, and gives stdout and then stderr.
    #[track_caller]
    fn run(&self, line: &str, status: i32) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
        command.args(line.split_whitespace()).arg("--offline");
        if !line.starts_with("quantize") {
            command.args(["--activations", "f32"]);
        }
        command.env("KGEN_CACHE", self.path("cache"));
        let output = command.current_dir(&self.0).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}: {text}");
        text
    }

    #[track_caller]
    fn quantize(&self, arguments: &str) -> String {
        self.run(&format!("quantize tiny.gguf {arguments} -o out.gguf"), 0)
    }

    /// Nothing may be left behind, whole or in part.
    #[track_caller]
    fn refuses(&self, line: &str, status: i32, cause: &str) {
        let files = || fs::read_dir(&self.0).unwrap().count();
        let before = files();
        assert_has(&self.run(line, status), cause);
        assert_eq!(files(), before);
    }

    fn divergence(&self, model: &str) -> f64 {
        let line = format!("perplexity {model} text --against tiny.gguf");
        number_after(&self.run(&line, 0), "KL divergence:")
    }

    /// The logarithms of the probabilities after each token.
    fn predictions(&self, model: &str, tokens: &[usize]) -> Vec<Vec<f64>> {
        let ids = Vec::from_iter(tokens.iter().map(usize::to_string)).join(",");
        self.run(&format!("logits {model} --tokens {ids} --out logits"), 0);
        let bytes = self.read("logits");
        let logits = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        let logits: Vec<f64> = logits.map(f64::from).collect();
        let normalise = |row: &[f64]| {
            let total = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            row.iter().map(|logit| logit - total).collect()
        };
        logits.chunks(VOCABULARY).map(normalise).collect()
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text}");
}

#[track_caller]
fn words_after<'a>(text: &'a str, start: &str) -> Vec<&'a str> {
    let rest = text.lines().find_map(|line| line.strip_prefix(start));
    rest.expect(text).split_whitespace().collect()
}

#[track_caller]
fn number_after(text: &str, start: &str) -> f64 {
    words_after(text, start)[0].parse().unwrap()
}

#[test]
fn more_bits_stay_closer_to_the_model() {
    let workspace = Workspace::new();
    let divergences = ["F32", "Q5_1", "MXFP4", "Q1_0"].map(|format| {
        workspace.quantize(&format!("--format {format}"));
        workspace.divergence("out.gguf")
    });
    assert_eq!(divergences[0], 0.0);
    assert!(divergences[1] < 1e-2, "{divergences:?}");
    assert!(divergences.is_sorted_by(|a, b| a < b), "{divergences:?}");
}

#[test]
fn the_table_shows_overrides_and_fallbacks_and_no_norm_or_router() {
    let output =
        Workspace::new().quantize("--format q4_k --tensor attn_k=F16 --tensor attn_[kq]=Q5_0");
    for (tensor, format, bits) in [
        ("blk.0.attn_output.weight", "Q4_K", "4.500"),
        ("blk.0.attn_k.weight", "F16", "16.000"),
        ("blk.1.attn_q.weight", "Q5_0", "5.500"),
        (EXPERT_STACK, "IQ4_NL", "4.500"),
    ] {
        assert_eq!(
            words_after(&output, &format!("{tensor}  "))[..2],
            [format, bits]
        );
    }
    assert_has(
        &output,
        "rows of 96 are not whole Q4_K blocks of 256; falling back to IQ4_NL",
    );
    assert_has(&output, "already quantized");
    assert!(!output.contains("norm") && !output.contains("gate_inp"));
}

#[track_caller]
fn assert_formats(output: &str, expected: &[(&str, &str)]) {
    for (tensor, format) in expected {
        let words = words_after(output, &format!("{tensor}.weight  "));
        assert_eq!(words[0], *format, "{tensor} in {output}");
    }
}

#[test]
fn a_mix_chooses_by_tensor_and_layer_and_has_its_own_fallbacks() {
    let mut model = support::granite_moe();
    model.tensor("token_embd.weight").kind = Kind::F32;
    let workspace = Workspace::with(&model);
    let output = workspace.quantize("--format q4_k_m --tensor attn_k=F16");
    // Only `attn_output` has rows of 256. The embedding is the head too.
    assert_formats(
        &output,
        &[
            ("token_embd", "Q8_0"),
            ("blk.0.attn_output", "Q4_K"),
            ("blk.0.attn_k", "F16"),
            ("blk.0.ffn_down_exps", "Q5_0"),
            ("blk.1.attn_v", "Q8_0"),
        ],
    );
    assert_formats(
        &workspace.quantize("--format IQ4_XS"),
        &[("token_embd", "IQ4_NL")],
    );
    assert_formats(
        &workspace.quantize("--mix IQ4_XS"),
        &[("token_embd", "Q8_0")],
    );
    workspace.refuses("quantize tiny.gguf --format Q4_K_X -o no.gguf", 2, "Q4_K_M");
    workspace.refuses("quantize tiny.gguf --mix Q4_0 -o no.gguf", 2, "unknown mix");
}

#[test]
fn a_users_mix_takes_a_users_format_and_its_faults_have_their_lines() {
    let (_, manual) = include_str!("../docs/quantize.md")
        .split_once("```toml\n")
        .unwrap();
    let (spec, workspace) = (manual.split_once("```").unwrap().0, Workspace::new());
    fs::create_dir(workspace.path("mine/mixes")).unwrap();
    workspace.write("mine/mixes/a.toml", spec.replace("\"Q6_K\"", "\"MY3\""));
    let output = workspace.quantize("--specs mine --mix mine");
    assert_formats(
        &output,
        &[("blk.0.attn_v", "MY3"), ("blk.1.attn_v", "Q5_0")],
    );
    for (right, wrong, cause) in [
        ("\"Q5_0\"", "\"Q5_9\"", "a.toml:5: unknown format"),
        (
            "\"attn_v\"",
            "\"attn_v.weight\"",
            "a.toml:8: list how names start",
        ),
        ("layers / 2", "depth", "a.toml:9: unknown name `depth`"),
        ("layers / 2", "layers / layer", "a.toml:9: division by zero"),
    ] {
        workspace.write("mine/mixes/a.toml", spec.replace(right, wrong));
        workspace.refuses(
            "quantize tiny.gguf --specs mine --mix mine -o no.gguf",
            1,
            cause,
        );
    }
}

#[test]
fn a_fallback_for_most_weights_is_a_warning() {
    let workspace = Workspace::new();
    let output = workspace.quantize("--format Q4_0");
    assert_has(&output, "% Q4_0, ");
    assert!(!output.contains("warning"), "{output}");
    let output = workspace.quantize("--format Q4_K");
    assert_has(
        output.lines().last().unwrap(),
        "do not divide rows of 64 or 96;",
    );
}

#[test]
fn side_scales_are_added_and_folded_in() {
    // The same model, but with weights too small for an E4M3 scale unless they are rescaled.
    let mut model = support::granite_moe();
    let stack = model.tensor(EXPERT_STACK);
    let scales = Vec::from_iter((0..stack.dims[2]).map(|expert| (64 << (2 * expert)) as f32));
    let size = stack.values.len() / scales.len();
    for (index, value) in stack.values.iter_mut().enumerate() {
        *value /= scales[index / size];
    }
    stack.kind = Kind::F32;
    model.add(
        "blk.0.ffn_up_exps.scale",
        Kind::F32,
        &[scales.len()],
        scales,
    );
    let workspace = Workspace::with(&model);
    workspace.quantize("--format F32");
    assert_eq!(workspace.divergence("out.gguf"), 0.0);

    let output = workspace.quantize("--format F8_E4M3");
    assert_has(
        &output,
        "does not load for an embedding; falling back to Q8_0",
    );
    let narrow = workspace.divergence("out.gguf");
    assert!(narrow < 0.1, "{narrow}");
    workspace.run("quantize out.gguf --format F32 -o wide.gguf", 0);
    assert!((workspace.divergence("wide.gguf") - narrow).abs() < 1e-4);

    let output = workspace.quantize("--format F32 --tensor embd|up_exps=NVFP4");
    assert_has(&output, "only kgen will run this file");
    let error = words_after(&output, &format!("{EXPERT_STACK}  "))[3].trim_end_matches('%');
    assert!(error.parse::<f64>().unwrap() < 10.0, "{output}");
}

#[test]
fn a_custom_format_travels_in_the_file() {
    let workspace = Workspace::new();
    let output = workspace.quantize("--specs mine --format my3");
    assert_eq!(
        words_after(&output, &format!("{EXPERT_STACK}  "))[..2],
        ["MY3", "3.500"]
    );
    let divergence = workspace.divergence("out.gguf");
    assert!(divergence > 0.0);

    // A later draft of the spec does not change what the file means.
    workspace.write("mine/formats/my3.toml", THREE_BITS.replace("3.5", "1.5"));
    assert_eq!(workspace.divergence("--specs mine out.gguf"), divergence);

    workspace.run("quantize out.gguf --format F32 -o wide.gguf", 0);
    assert!((workspace.divergence("wide.gguf") - divergence).abs() < 1e-4);
    assert!(!String::from_utf8_lossy(&workspace.read("wide.gguf")).contains("kgen.formats"));
}

#[test]
fn specs_in_a_file_are_checked() {
    let spec = |from, to| vec![THREE_BITS.replace(from, to)];
    for (version, specs, cause) in [
        (2, spec("", ""), "update kgen"),
        (1, spec("MY3", "q4_0"), "built-in format q4_0"),
        (1, spec("block =", "ggml_type = 2\nblock ="), "`ggml_type`"),
        (1, spec("14", "13"), "kgen.formats.specs[0]:10:"),
        (1, vec![THREE_BITS.into(); 2], "second format named MY3"),
        (1, vec![" ".repeat(2 << 20)], "over the limit"),
    ] {
        let mut model = support::llama();
        model.set("kgen.formats.version", version as u32);
        model.set("kgen.formats.specs", specs);
        Workspace::with(&model).refuses("perplexity tiny.gguf text", 1, cause);
    }
    let workspace = Workspace::new();
    workspace.write("mine/formats/my3.toml", &spec("MY3", "Q5_0")[0]);
    let line = "quantize tiny.gguf --specs mine --format Q5_0 -o out.gguf";
    workspace.refuses(line, 2, "give it another name");
}

fn older_imatrix(name: &str, sums: &[f32]) -> Vec<u8> {
    let count = |count: usize| (count as u32).to_le_bytes();
    let sums_bytes = Vec::from_iter(sums.iter().flat_map(|sum| sum.to_le_bytes()));
    let head = [count(1), count(name.len())].concat();
    [
        &head,
        name.as_bytes(),
        &count(7),
        &count(sums.len()),
        &sums_bytes,
    ]
    .concat()
}

#[test]
fn both_forms_of_imatrix_steer_each_expert() {
    let mut model = support::granite_moe();
    let dims = model.tensor(EXPERT_STACK).dims.clone();
    let workspace = Workspace::with(&model);
    let quantized = |imatrix: &str| {
        workspace.quantize(&format!("--format Q2_0 {imatrix}"));
        workspace.read("out.gguf")
    };
    // No token reached any expert but the third.
    let mut sums = vec![0.0; HIDDEN * dims[2]];
    for column in 0..HIDDEN {
        sums[2 * HIDDEN + column] = (column % 5).pow(4) as f32;
    }
    workspace.write("older", older_imatrix(EXPERT_STACK, &sums));
    let name = format!("{EXPERT_STACK}.in_sum2");
    (Gguf::default().add(&name, Kind::F32, &[HIDDEN, dims[2]], sums))
        .write(workspace.path("newer"));

    let (plain, steered) = (quantized(""), quantized("--imatrix newer"));
    assert!(steered == quantized("--imatrix older"));
    let changed = Vec::from_iter((0..plain.len()).filter(|&at| plain[at] != steered[at]));
    let expert_bytes = dims[1] * 18;
    assert!(changed.len() > expert_bytes / 4);
    assert!(changed[changed.len() - 1] - changed[0] < expert_bytes);
}

#[test]
fn a_folder_gives_the_importance_and_the_file_that_its_gguf_does() {
    let mut model = support::granite_moe();
    (model.tensors.values_mut()).for_each(|it| it.kind = Kind::F32);
    let workspace = Workspace::with(&model);
    Folder::of(&model).write(workspace.path("folder"));
    let tables = ["tiny.gguf", "folder"].map(|model| {
        let output = workspace.run(&format!("imatrix {model} text --ctx 16 --windows 2"), 0);
        assert_has(&output, "from 2 windows of 16 tokens");
        let line = format!("quantize {model} --format Q2_0 --imatrix imatrix.gguf -o out.gguf");
        let output = workspace.run(&line, 0);
        assert!(!output.contains("not in the importance"), "{output}");
        let table = output.split_once("total").unwrap().0.to_owned();
        (
            workspace.read("imatrix.gguf"),
            table,
            workspace.divergence("out.gguf"),
        )
    });
    assert!(tables[0] == tables[1], "{}\n{}", tables[0].1, tables[1].1);
    workspace.refuses("imatrix tiny.gguf text -o text", 2, "would overwrite");
    workspace.refuses("imatrix text tiny.gguf", 2, "give the model first");
}

#[test]
fn a_budget_is_kept_and_spent() {
    let workspace = Workspace::new();
    workspace.quantize("--format Q5_0");
    let size = workspace.read("out.gguf").len();
    workspace.quantize(&format!("--size {}MB", size as f64 / 1e6));
    let chosen = workspace.read("out.gguf").len();
    assert!(
        chosen <= size && chosen > size / 100 * 98,
        "{chosen} of {size}"
    );

    let output =
        workspace.quantize("--specs mine --format MY3,Q5_0 --tensor 0.attn_k=F16 --bits 5");
    let bits = number_after(&output, "total");
    assert!((4.8..=5.0).contains(&bits), "{output}");
    assert_formats(&output, &[("blk.0.attn_k", "F16"), ("token_embd", "Q5_0")]);
    assert_has(&output, "% MY3");
}

#[test]
fn a_budgets_bits_follow_the_sensitivities() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("mine/mixes")).unwrap();
    for (layer, formats) in [(0, ["Q5_1", "MY3"]), (1, ["MY3", "Q5_1"])] {
        let spec = format!(
            "version = 1\nname = 'mine'\nsummary = 'A test'\nformats = ['MY3', 'Q5_1']\n\
             [[rule]]\ntensors = ['']\nwhen = 'layer != {layer}'\nsensitivity = 0"
        );
        workspace.write("mine/mixes/a.toml", spec);
        let output = workspace.quantize("--specs mine --mix mine --bits 8");
        assert_formats(
            &output,
            &[("blk.0.attn_q", formats[0]), ("blk.1.attn_q", formats[1])],
        );
    }
}

#[test]
fn wrong_requests_and_damaged_inputs_are_refused() {
    let mut model = support::granite_moe();
    let workspace = Workspace::with(&model);
    let damaged = model.tensor("blk.1.attn_output.weight");
    damaged.values[300] = f32::NAN;
    model.write(workspace.path("damaged.gguf"));
    workspace.write("short", older_imatrix(EXPERT_STACK, &[1.0; HIDDEN]));
    workspace.write("other", older_imatrix("unknown.weight", &[1.0]));
    workspace.write("negative", older_imatrix(EXPERT_STACK, &[-1.0]));
    for (arguments, status, cause) in [
        ("tiny.gguf --bits 3", 2, "need --bits 4."),
        ("tiny.gguf --size 0.01MB", 2, "need --size 0."),
        ("tiny.gguf --bits nan", 2, "such as 4.25"),
        ("tiny.gguf --mix budget", 2, "add --bits or --size"),
        ("tiny.gguf --mix Q4_K_M --bits 5", 2, "has no `formats`"),
        ("tiny.gguf --format Q4_0,Q8_0", 2, "only with --bits"),
        ("tiny.gguf --format Q9", 2, "unknown format"),
        (
            "tiny.gguf --format Q5_0 --tensor norm=F16",
            2,
            "matches no tensor",
        ),
        ("tiny.gguf --format Q5_0 --tensor attn", 2, "PATTERN=F"),
        ("mine --format Q5_0", 1, "config.json"),
        (
            "damaged.gguf --format Q5_0",
            1,
            "row 1 of blk.1.attn_output",
        ),
        (
            "tiny.gguf --format Q5_0 --imatrix text",
            1,
            "not an importance",
        ),
        (
            "tiny.gguf --format Q5_0 --imatrix short",
            1,
            "has 64 values",
        ),
        (
            "tiny.gguf --format Q5_0 --imatrix other",
            1,
            "none of this model's",
        ),
        (
            "tiny.gguf --format Q5_0 --imatrix negative",
            1,
            "is negative",
        ),
    ] {
        workspace.refuses(&format!("quantize {arguments} -o out.gguf"), status, cause);
    }
    let before = workspace.read("tiny.gguf");
    let line = "quantize tiny.gguf --format Q5_0 -o mine/../tiny.gguf";
    workspace.refuses(line, 2, "would overwrite the input");
    assert!(workspace.read("tiny.gguf") == before);
}

#[test]
fn a_rule_or_a_pattern_with_no_effect_gets_a_note() {
    let workspace = Workspace::new();
    let rule = |tensor| format!("[[rule]]\ntensors = ['{tensor}']\nformat = 'Q8_0'\n");
    let head = "version = 1\nname = 'mine'\nsummary = 'a test'\nformat = 'Q4_0'\n";
    fs::create_dir(workspace.path("mine/mixes")).unwrap();
    workspace.write(
        "mine/mixes/mine.toml",
        [head, &rule("attn_q"), &rule("atn_v")].concat(),
    );
    let notes = |flags| {
        workspace.run(
            &format!("quantize tiny.gguf --specs mine {flags} -o out"),
            0,
        )
    };
    let of_mine = notes("--mix mine");
    assert_eq!(
        of_mine.matches("this rule names none").count(),
        1,
        "{of_mine}"
    );
    assert!(of_mine.contains("mine.toml:9: this rule") && of_mine.contains(" attn_v,"));
    let shadowed = notes("--mix Q4_K_M --tensor attn=Q4_0 --tensor attn_v=Q8_0");
    assert!(shadowed.contains("--tensor attn_v has no effect") && !shadowed.contains("this rule"));
}

#[test]
fn perplexity_and_divergence_follow_from_the_logits() {
    let mut model = support::llama();
    model.set("tokenizer.ggml.add_bos_token", false);
    let Value::Array(names) = model.metadata["tokenizer.ggml.tokens"].clone() else {
        panic!("the vocabulary is an array");
    };
    let workspace = Workspace::with(&model);
    workspace.quantize("--format Q2_0");
    // Each digit is a token. The last three make no whole window.
    let text = "3141592653589793238";
    workspace.write("text", text);
    let token = |digit: char| {
        let is_digit = |name: &Value| matches!(name, Value::String(it) if *it == digit.to_string());
        names.iter().position(is_digit).unwrap()
    };
    let tokens: Vec<usize> = text.chars().map(token).collect();
    let (mut loss, mut divergence) = (0.0, 0.0);
    for window in tokens.chunks_exact(8) {
        let [own, base] = ["out.gguf", "tiny.gguf"].map(|it| workspace.predictions(it, window));
        for position in 4..7 {
            loss -= own[position][window[position + 1]] / 6.0;
            let pairs = base[position].iter().zip(&own[position]);
            divergence += pairs.map(|(p, q)| p.exp() * (p - q)).sum::<f64>() / 6.0;
        }
    }
    let output = workspace.run("perplexity out.gguf text --against tiny.gguf --ctx 8", 0);
    assert_has(&output, "scored 6 tokens");
    assert!((number_after(&output, "perplexity:").ln() - loss).abs() < 1e-4);
    assert!((number_after(&output, "KL divergence:") - divergence).abs() < 1e-4);
    let output = workspace.run("perplexity out.gguf text --ctx 8 --windows 1", 0);
    assert_has(&output, "scored 3 tokens");
}

#[test]
fn perplexity_refuses_another_vocabulary_and_too_little_text() {
    let mut model = support::llama();
    let workspace = Workspace::with(&model);
    if let Some(Value::Array(names)) = model.metadata.get_mut("tokenizer.ggml.tokens") {
        names.swap(50, 51);
    }
    model.write(workspace.path("other.gguf"));
    let line = "perplexity tiny.gguf text --against other.gguf";
    workspace.refuses(line, 2, "differ at token 50");
    workspace.refuses("perplexity tiny.gguf text --ctx 2", 2, "raise --ctx");
    workspace.refuses("perplexity tiny.gguf absent", 1, "cannot read absent");
    workspace.write("text", "");
    workspace.refuses("perplexity tiny.gguf text", 2, "at least 3 are needed");
}
