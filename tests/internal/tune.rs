//! The tuner's decisions, on the emulator with a scripted clock.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use tempfile::TempDir;

use super::clocked::Clocked;
use super::rig::{Rig, options};
use crate::device::Function;
use crate::error::{Error, Result};
use crate::kernels::{Arguments, Compiled};
use crate::ops::product::{Operand, Product, pass_operand};
use crate::spec::{Operation, ShapeCase, Specs};
use crate::tune::{Effort, Key, Profile, TimedModel, TrialResult, TuneOptions, erased};

struct Bench {
    rig: Rig,
    timings: Rc<Cell<usize>>,
}

/// Only the given variants offer `matmul`. Each is the row core with one edit, and they are ranked in
/// the order given.
fn bench(variants: &[(&str, (&str, &str))]) -> Bench {
    let (folder, built_in) = (TempDir::new().unwrap(), Specs::load(None).unwrap());
    let write = |name: String, text: String| {
        fs::create_dir_all(folder.path().join(&name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), text).unwrap();
    };
    let spec = |name: &str, operation: &str, core: &str, cost: usize| {
        format!(
            "version = 1\nname = '{name}'\nsummary = 'a test'\noperations = ['{operation}']\ncore = '{core}'\n\
             input = 'int8'\n[derived]\nthreads = 64\nrows = 2\nslices = 1\nstages = 0\nahead = 1\ncost = {cost}\n\
             inline = {}\n",
            usize::from(!name.starts_with("apart"))
        )
    };
    let row = "cores/row.cu.tera";
    for variant in built_in.variants() {
        write(
            format!("variants/{}.toml", variant.name),
            spec(&variant.name, "moe_down", row, 0),
        );
    }
    for (cost, &(name, (from, to))) in variants.iter().enumerate() {
        assert!(built_in.templates()[row].contains(from));
        write(
            format!("templates/cuda/{name}.tera"),
            built_in.templates()[row].replacen(from, to, 1),
        );
        write(
            format!("variants/{name}.toml"),
            spec(name, "matmul", &format!("{name}.tera"), cost),
        );
    }
    // A variant's time is the number after `us` in its name.
    let clocked = Clocked::new(|titles| {
        let time = |title: &&str| Some(title.split_once("_us")?.1.parse::<f64>().unwrap());
        titles.iter().filter_map(time).sum()
    });
    let timings = clocked.timings.clone();
    Bench {
        rig: Rig::new(Specs::load(Some(folder.path())).unwrap(), Rc::new(clocked)),
        timings,
    }
}

const SOUND: (&str, &str) = ("", "");
const WRONG: (&str, &str) = ("group >= K / 32", "group >= K / 32 - 1");
const BROKEN: (&str, &str) = ("struct Core", "strukt Core");

impl Bench {
    fn product(&self, k: usize) -> Product {
        let case = ShapeCase {
            operation: Operation::Matmul,
            format: "Q4_0".into(),
            m: 1,
            n: 20,
            k,
            experts: 0,
            used: 0,
        };
        Product::from_case(&case, &self.rig.specs).unwrap()
    }

    /// The chosen variant, and whether anything was timed to choose it.
    fn choose(&self, k: usize, options: &TuneOptions, cache: &Path) -> Result<(String, bool)> {
        let before = self.timings.get();
        let chosen = self.rig.tuner(options, cache).choose(&[&self.product(k)])?;
        Ok((chosen[0].0.name.clone(), self.timings.get() > before))
    }
}

fn chosen(name: &str, timed: bool) -> (String, bool) {
    (name.to_owned(), timed)
}

#[test]
fn a_fast_wrong_candidate_and_one_that_does_not_compile_are_dropped_and_the_tune_goes_on() {
    let bench = bench(&[
        ("a_us900", SOUND),
        ("b_us1", WRONG),
        ("c_us1", BROKEN),
        ("i_us1", ("values.ahead", "values.misspelt")),
        ("d_us500", SOUND),
    ]);
    let (cache, options) = (TempDir::new().unwrap(), options(Effort::Quick));
    let mut seen = Vec::new();
    let contest =
        bench
            .rig
            .tuner(&options, cache.path())
            .tune(&[&bench.product(768)], &mut |_, contest| {
                assert_eq!(contest.winner().candidate.to_string(), "d_us500");
                seen.extend(contest.trials.iter().map(|trial| match &trial.result {
                    TrialResult::Timed {
                        microseconds,
                        identical,
                    } => format!("{microseconds} {identical}"),
                    TrialResult::Dropped(reason) => {
                        format!(
                            "dropped {}",
                            reason.starts_with("wrong: in output 0, element")
                        )
                    }
                }));
                Ok(())
            });
    contest.unwrap();
    assert_eq!(
        seen,
        ["900 true", "dropped true", "dropped false", "500 true"]
    );
}

#[test]
fn a_variant_that_always_spills_still_beats_a_slow_one() {
    let (bench, cache) = (
        bench(&[("a_us900", SOUND), ("spills_us50", SOUND)]),
        TempDir::new().unwrap(),
    );
    assert_eq!(
        bench
            .choose(768, &options(Effort::Quick), cache.path())
            .unwrap(),
        chosen("spills_us50", true)
    );
}

#[test]
fn with_no_right_candidate_the_tune_fails() {
    let failure = |variant| {
        let cache = TempDir::new().unwrap();
        (bench(&[variant]).choose(768, &options(Effort::Quick), cache.path())).unwrap_err()
    };
    let wrong = "no candidate for matmul Q4_0 m=1 n=20 k=768 gives the right result";
    assert!(matches!(failure(("b_us1", WRONG)), Error::Miscompiled(it) if it.contains(wrong)));
    // Another compiler would not help.
    assert!(matches!(failure(("c_us1", BROKEN)), Error::Tune(it) if it.contains("compiles with")));
}

#[test]
fn the_default_stays_unless_a_rival_wins_by_more_than_the_noise() {
    let (bench, cache) = (
        bench(&[("a_us900", SOUND), ("e_us895", SOUND)]),
        TempDir::new().unwrap(),
    );
    assert_eq!(
        bench
            .choose(768, &options(Effort::Quick), cache.path())
            .unwrap(),
        chosen("a_us900", true)
    );
}

#[test]
fn stored_results_serve_only_their_own_shape_effort_and_source() {
    let (first, cache) = (
        bench(&[("a_us900", SOUND), ("d_us500", SOUND)]),
        TempDir::new().unwrap(),
    );
    let quick = options(Effort::Quick);
    let choose =
        |bench: &Bench, k, options: &TuneOptions| bench.choose(k, options, cache.path()).unwrap();
    assert_eq!(choose(&first, 768, &quick), chosen("d_us500", true));
    assert_eq!(choose(&first, 768, &quick), chosen("d_us500", false));
    assert_eq!(choose(&first, 640, &quick), chosen("d_us500", true));
    assert_eq!(
        choose(&first, 768, &options(Effort::Off)),
        chosen("a_us900", false)
    );
    assert_eq!(
        choose(
            &first,
            768,
            &TuneOptions {
                retune: true,
                ..options(Effort::Quick)
            }
        ),
        chosen("d_us500", true)
    );
    assert_eq!(
        choose(&first, 768, &options(Effort::Full)),
        chosen("d_us500", true)
    );
    assert_eq!(choose(&first, 768, &quick), chosen("d_us500", false));

    let mut forcing = options(Effort::Quick);
    forcing.forced.insert(
        Operation::Matmul,
        first.rig.specs.variant("a_us900").unwrap(),
    );
    assert_eq!(choose(&first, 768, &forcing), chosen("a_us900", true));
    assert_eq!(choose(&first, 768, &quick), chosen("d_us500", false));

    // A new rival gets its turn.
    let wider = bench(&[("a_us900", SOUND), ("d_us500", SOUND), ("h_us100", SOUND)]);
    assert_eq!(choose(&wider, 768, &quick), chosen("h_us100", true));
    assert_eq!(choose(&first, 768, &quick), chosen("d_us500", true));

    // The winner's template has changed for the worse, and then the winner is gone.
    assert_eq!(
        choose(
            &bench(&[("a_us900", SOUND), ("d_us500", WRONG)]),
            768,
            &quick
        ),
        chosen("a_us900", true)
    );
    assert_eq!(
        choose(&bench(&[("a_us900", SOUND)]), 640, &quick),
        chosen("a_us900", true)
    );

    let profile = fs::read_dir(cache.path().join("profiles"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    fs::write(profile, "version = 1\n[[sha").unwrap();
    assert_eq!(choose(&first, 768, &quick), chosen("d_us500", true));
    assert_eq!(choose(&first, 768, &quick), chosen("d_us500", false));
}

/// A model in which one kernel is slow, and every kernel gains from releasing the next at once.
struct Model {
    slow: Vec<Function>,
    time: f64,
    call: Arguments,
}

impl TimedModel for Model {
    fn rows(&self) -> usize {
        1
    }

    fn install(&mut self, _: &Key, kernel: &Compiled) -> Result<bool> {
        let function = kernel.launches(1, &[&self.call])?.remove(0).function;
        let is_slow = self
            .slow
            .iter()
            .any(|it| Arc::ptr_eq(&it.handle, &function.handle));
        self.time = if is_slow { 2000.0 } else { 1000.0 };
        self.time -= if kernel.pace.to_string() == " release=start" {
            100.0
        } else {
            0.0
        };
        Ok(true)
    }

    fn time(&mut self) -> Result<f64> {
        Ok(self.time)
    }
}

#[test]
fn a_close_rival_and_another_pace_can_win_inside_the_model() {
    let bench = bench(&[("a_us900", SOUND), ("f_us950", SOUND), ("g_us5000", SOUND)]);
    let (cache, options) = (TempDir::new().unwrap(), options(Effort::Quick));
    let (mut tuner, products) = (
        bench.rig.tuner(&options, cache.path()),
        [bench.product(768)],
    );
    let (candidate, kernel) = tuner.choose(&erased(&products)).unwrap().remove(0);
    assert_eq!(candidate.to_string(), "a_us900");

    let mut call = Arguments::default();
    call.address("x", 0).address("out0", 0);
    pass_operand(
        &mut call,
        0,
        Operand::Dense {
            tiles: 0,
            scale: 1.0,
        },
    );
    let slow = vec![kernel.launches(1, &[&call]).unwrap().remove(0).function];
    let mut model = Model {
        slow,
        time: 0.0,
        call,
    };
    tuner.confirm(&mut model).unwrap();
    assert_eq!(model.time, 900.0);
    let stored = bench
        .rig
        .tuner(&options, cache.path())
        .choose(&erased(&products))
        .unwrap();
    assert_eq!(stored[0].0.to_string(), "f_us950 release=start");
}

#[test]
fn the_fastest_with_a_further_pass_goes_into_the_model_however_slow_it_is_alone() {
    let names = [
        "a_us900",
        "g_us5000",
        "apart_us4000",
        "apart_us3000",
        "f_us950",
    ];
    let bench = bench(&names.map(|it| (it, SOUND)));
    let (cache, options) = (TempDir::new().unwrap(), options(Effort::Quick));
    let mut finalists = Vec::new();
    let mut tuner = bench.rig.tuner(&options, cache.path());
    let tuned = tuner.tune(&[&bench.product(768)], &mut |_, contest| {
        let name = |&(trial, _): &(usize, _)| contest.trials[trial].candidate.name.clone();
        finalists.extend(contest.finalists.iter().map(name));
        Ok(())
    });
    tuned.unwrap();
    assert_eq!(finalists, ["a_us900", "apart_us3000", "f_us950"]);
}

#[test]
fn a_shipped_winner_is_adopted_untimed_but_only_if_it_is_right() {
    for (edit, adopted) in [(SOUND, 1), (WRONG, 0)] {
        let (bench, cache) = (
            bench(&[("a_us900", SOUND), ("e_us895", edit)]),
            TempDir::new().unwrap(),
        );
        let (path, quick) = (cache.path().join("shipped.toml"), options(Effort::Quick));
        fs::write(&path, VERSION_1).unwrap();
        let products = [bench.product(768), bench.product(640)];
        let mut wanted = erased(&products);
        let taken = bench
            .rig
            .tuner(&quick, cache.path())
            .adopt(&Profile::read(&path).unwrap(), &mut wanted);
        assert_eq!((taken.unwrap().len(), wanted.len()), (adopted, 2 - adopted));
        let expected = if adopted == 1 {
            chosen("e_us895", false)
        } else {
            chosen("a_us900", true)
        };
        assert_eq!(bench.choose(768, &quick, cache.path()).unwrap(), expected);
    }
    assert!(Profile::shipped("NVIDIA H100 80GB HBM3").unwrap().is_some());
    assert!(Profile::shipped("another card").unwrap().is_none());
}

/// As the first release wrote it. Every later one must read this text.
const VERSION_1: &str = r#"version = 1
gpu = "emulator"
arch = "sm_90a"
compiler = "any"

[[shape]]
product = "matmul Q4_0 m=1 n=20 k=768"
variant = "e_us895"
effort = "quick"
source = "0123456789abcdef"

[shape.axes]

[shape.pace]
release = "end"
prefetch_mb = 6

[shape.microseconds]
a_us900 = 900.0
e_us895 = 895.0
"#;

#[test]
fn a_pinned_profile_stands_until_the_specs_drop_its_variant() {
    let cache = TempDir::new().unwrap();
    let path = cache.path().join("pinned.toml");
    let pinning = |text: &str| {
        fs::write(&path, text).unwrap();
        Profile::read(&path).map(|it| TuneOptions {
            pinned: Some(it),
            ..options(Effort::Quick)
        })
    };
    let both = bench(&[("a_us900", SOUND), ("e_us895", SOUND)]);
    let pinned = pinning(&format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))).unwrap();
    assert_eq!(
        both.choose(768, &pinned, cache.path()).unwrap(),
        chosen("e_us895", false)
    );
    assert_eq!(
        both.choose(640, &pinned, cache.path()).unwrap(),
        chosen("a_us900", true)
    );
    assert_eq!(
        bench(&[("a_us900", SOUND)])
            .choose(768, &pinned, cache.path())
            .unwrap(),
        chosen("a_us900", true)
    );

    let wrong = bench(&[("a_us900", SOUND), ("e_us895", WRONG)]).choose(768, &pinned, cache.path());
    assert!(
        wrong
            .unwrap_err()
            .to_string()
            .contains("which is wrong here")
    );

    let refusal = |text: String| pinning(&text).err().unwrap().to_string();
    assert!(
        refusal(VERSION_1.replace("version = 1", "version = 2\nnew = 1"))
            .contains("version 1, not 2")
    );
    assert!(refusal(VERSION_1.replace("quick", "slow")).contains("pinned.toml:9:"));

    // What `tune --out` writes can be pinned.
    let quick = options(Effort::Quick);
    let mut tuner = both.rig.tuner(&quick, cache.path());
    tuner
        .tune(&[&both.product(512)], &mut |_, _| Ok(()))
        .unwrap();
    tuner.store.into_fresh().write(&path).unwrap();
    let written = pinning(&fs::read_to_string(&path).unwrap()).unwrap();
    assert_eq!(
        both.choose(512, &written, TempDir::new().unwrap().path())
            .unwrap(),
        chosen("a_us900", false)
    );
}
