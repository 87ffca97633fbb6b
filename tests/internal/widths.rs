//! How a model's wider steps get their kernels, and that this changes no answer.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::clocked::Clocked;
use super::models::{logits_of, plan_of, quantized_llama};
use super::operations::entrants;
use super::rig::{Rig, options};
use crate::backend::Capacity;
use crate::backend::gpu::{GpuBackend, problems_of};
use crate::device::Limited;
use crate::ops::Graph;
use crate::ops::product::as_product;
use crate::report::Report;
use crate::spec::{Operation, Specs};
use crate::tune::{Effort, Problem, Profile, TuneOptions};

fn capacity(sequences: usize) -> Capacity {
    Capacity {
        context: Some(8),
        sequences,
        ..Capacity::default()
    }
}

/// Of the first sequence's second step, in an engine for `sequences`, beside `others`.
fn logits(
    (rig, graph): (&Rig, &Graph),
    (options, cache): (&TuneOptions, &Path),
    [sequences, others]: [usize; 2],
) -> Vec<f32> {
    let tuner = &mut rig.tuner(options, cache);
    let backend = GpuBackend::new(rig.device.clone(), tuner, graph, capacity(sequences));
    let prompts = &[0; 4][..=others];
    logits_of(&mut backend.unwrap(), graph.vocabulary(), prompts, 2).swap_remove(1 + others)
}

#[test]
fn what_sets_an_order_for_a_wide_step_does_so_in_an_engine_without_that_step() {
    let (rig, folder) = (Rig::emulated(), tempfile::tempdir().unwrap());
    let (graph, plain) = (plan_of(&rig, &quantized_llama()), options(Effort::Off));
    let both = |options| [1, 4].map(|it| logits((&rig, &graph), (options, folder.path()), [it, 0]));
    let [usual, _] = both(&plain);

    let problems = problems_of(&graph, rig.generator.arch(), capacity(1), None).unwrap();
    let mut products = problems.iter().filter_map(|it| as_product(&**it));
    let product = products.find(|it| it.m == 1).unwrap().to_string();
    let text = format!(
        "version = 1\ngpu = ''\narch = ''\ncompiler = ''\n[[shape]]\nproduct = '{}'\n\
         variant = 'mma'\neffort = 'quick'\nsource = ''\naxes = {{}}\n",
        product.replace(" m=1 ", " m=4 ")
    );
    let path = folder.path().join("wide.toml");
    fs::write(&path, text).unwrap();
    let pinned = TuneOptions {
        pinned: Some(Profile::read(&path).unwrap()),
        ..options(Effort::Off)
    };
    let [narrow, wide] = both(&pinned);
    assert!(narrow == wide && narrow != usual);

    let for_prompts = TuneOptions {
        forced: [(Operation::Matmul, rig.specs.variant("gemm").unwrap())].into(),
        ..options(Effort::Off)
    };
    assert!(both(&for_prompts) == [usual.clone(), usual]);
}

/// Alone, all kernels take the same time. Among others, those with a ring of one step are faster.
fn crowded_clock(candidates: &[&str]) -> f64 {
    let is_alone = HashSet::<&&str>::from_iter(candidates).len() == 1;
    let time = |it: &&str| 10.0 - f64::from(!is_alone && it.contains("depth=1"));
    candidates.iter().map(time).sum()
}

fn pinning_defaults(rig: &Rig, problems: &[Box<dyn Problem>], folder: &Path) -> TuneOptions {
    let defaults = (problems.iter()).map(|it| (&**it, entrants(rig, &**it, Effort::Off).remove(0)));
    let (path, defaults) = (folder.join("narrow.toml"), Vec::from_iter(defaults));
    let profile = Profile::untimed(&rig.space(&options(Effort::Off)), String::new(), &defaults);
    profile.write(&path).unwrap();
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, text.replace("\"off\"", "\"quick\"")).unwrap();
    TuneOptions {
        pinned: Some(Profile::read(&path).unwrap()),
        ..options(Effort::Quick)
    }
}

#[derive(Default)]
struct Uploads(AtomicUsize);

impl Report for Uploads {
    fn note(&self, _: &str) {}

    fn progress(&self, task: &str, done: u64, total: u64) {
        let ends_one = task == "loading weights" && done == total;
        self.0.fetch_add(ends_one.into(), Ordering::Relaxed);
    }
}

#[test]
fn weights_stay_on_the_card_after_the_round_in_the_model_if_there_is_room() {
    let (rig, off) = (Rig::emulated(), options(Effort::Off));
    let (graph, folder) = (
        plan_of(&rig, &quantized_llama()),
        tempfile::tempdir().unwrap(),
    );
    let untuned = logits((&rig, &graph), (&off, folder.path()), [1, 0]);
    let mut problems = problems_of(&graph, rig.generator.arch(), capacity(1), None).unwrap();
    problems.retain(|it| !it.to_string().ends_with("appends"));
    let quick = pinning_defaults(&rig, &problems, folder.path());

    for (bytes, expected) in [(4 << 30, 1), (2 << 30, 2)] {
        let device = Limited::new(Rc::new(Clocked::new(|_| 10.0)), bytes);
        let rig = Rig::new(Specs::load(None).unwrap(), Rc::new(device));
        let (cache, uploads) = (tempfile::tempdir().unwrap(), Uploads::default());
        let mut tuner = rig.tuner(&quick, cache.path());
        tuner.report = &uploads;
        let backend = GpuBackend::new(rig.device.clone(), &mut tuner, &graph, capacity(1));
        assert!(logits_of(&mut backend.unwrap(), graph.vocabulary(), &[0], 2)[1] == untuned);
        assert_eq!(uploads.0.load(Ordering::Relaxed), expected);
    }
}

#[test]
fn products_for_a_few_rows_are_chosen_inside_the_model() {
    let (clocked, folder) = (Clocked::new(crowded_clock), tempfile::tempdir().unwrap());
    let timings = clocked.timings.clone();
    let rig = Rig::new(Specs::load(None).unwrap(), Rc::new(clocked));
    let (graph, off) = (plan_of(&rig, &quantized_llama()), options(Effort::Off));

    // Only the twins are left to tune.
    let problems = problems_of(&graph, rig.generator.arch(), capacity(4), None).unwrap();
    let quick = pinning_defaults(&rig, &problems, folder.path());
    let tuned = logits((&rig, &graph), (&quick, folder.path()), [4, 3]);
    assert!(tuned == logits((&rig, &graph), (&off, folder.path()), [1, 0]));

    let stored = fs::read_dir(folder.path().join("profiles")).unwrap().next();
    let stored = fs::read_to_string(stored.unwrap().unwrap().path()).unwrap();
    let stored: toml::Table = stored.parse().unwrap();
    let mut contested = 0;
    for entry in stored["shape"].as_array().unwrap() {
        let Some(rivals) = entry.get("step_microseconds").and_then(|it| it.as_table()) else {
            continue;
        };
        assert!(entry["product"].as_str().unwrap().contains(" m=4 "));
        let shallow = rivals.keys().filter(|it| it.contains("depth=1")).count();
        let depth = entry["axes"].get("depth").and_then(|it| it.as_integer());
        assert_eq!(depth == Some(1), shallow > 0, "{entry}");
        contested += usize::from(0 < shallow && shallow < rivals.len());
    }
    assert!(contested > 0, "{stored}");

    let before = timings.get();
    logits((&rig, &graph), (&quick, folder.path()), [4, 0]);
    assert_eq!(timings.get(), before);
}
