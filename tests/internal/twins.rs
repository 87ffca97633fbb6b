//! A twin gives the bits of its matvec.

use std::path::Path;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use super::clocked::Clocked;
use super::products::draw_kernels;
use super::rig::{Rig, options, shapes_to_draw};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::ops::product::{Case, Product, ProductFixture};
use crate::report::Report;
use crate::spec::{Operation, ShapeCase, Specs};
use crate::tune::{Effort, Fixture, Profile, TuneOptions, erased};

/// Each `stride`th format and those that rotate, on drawn operations and shapes.
fn twins_give_the_same_bits(rig: &Rig, stride: usize) {
    let (checker, mut pairs) = (rig.checker(), Vec::new());
    for twin in rig.variants().filter(|it| it.twin_of.is_some()) {
        let matvec = [rig.specs.variant(twin.twin_of.as_ref().unwrap()).unwrap()];
        let formats = rig.specs.formats().iter().enumerate();
        for (_, format) in formats.filter(|(at, it)| at % stride == 0 || it.rotation.is_some()) {
            let count = shapes_to_draw(if stride == 1 { 2 } else { 1 });
            for (product, wide) in draw_kernels(rig, format, twin, &twin.operations, count) {
                let (narrow, _) = product.fitting(&rig.generator, &matvec, 4).unwrap();
                let narrow = narrow.into_iter().find(|it| it.order == wide.order);
                pairs.extend(narrow.map(|narrow| (product, [narrow, wide])));
            }
        }
    }
    let has = |axis: &str| pairs.iter().any(|(_, [_, wide])| wide.value(axis) > 1);
    assert!(has("strands") && pairs.iter().any(|it| it.0.norm) && pairs.len() > 8);
    let kernels =
        (pairs.iter()).flat_map(|(product, both)| both.iter().map(move |it| (product, it)));
    let kernels = Vec::from_iter(
        checker
            .compile(kernels)
            .unwrap()
            .into_iter()
            .map(Result::unwrap),
    );
    for ((product, candidates), kernels) in pairs.iter().zip(kernels.chunks(2)) {
        let case = Case::new(product, product.m.min(19), 30.0, 1);
        let fixture = ProductFixture::new(rig.testbed(), case, &[&kernels[0], &kernels[1]], 0);
        let fixture = fixture.unwrap();
        let bits = [0, 1].map(|it| {
            fixture
                .check(&kernels[it], &candidates[it])
                .unwrap()
                .unwrap()
        });
        assert!(bits[0] == bits[1], "{product} as {}", candidates[1]);
    }
}

#[test]
fn twins_give_the_same_bits_in_the_emulator() {
    twins_give_the_same_bits(&Rig::emulated(), 4);
}

#[test]
#[ignore = "needs a GPU"]
fn twins_give_the_same_bits_on_the_gpu() {
    twins_give_the_same_bits(&Rig::gpu(), 1);
}

#[test]
fn a_matvec_that_is_replaced_loses_its_twin() {
    let folder = tempfile::tempdir().unwrap();
    let text = Specs::load(None)
        .unwrap()
        .variant("mma")
        .unwrap()
        .text
        .clone();
    std::fs::create_dir(folder.path().join("variants")).unwrap();
    let changed = text.replace("floats_alike = true", "");
    std::fs::write(folder.path().join("variants/mma.toml"), changed).unwrap();
    let specs = Specs::load(Some(folder.path())).unwrap();
    assert!(
        specs.variant("mma_wide").is_err()
            && specs.variant("wgmma_wide").is_err()
            && specs.variant("dp4a_wide").is_ok()
    );
}

#[derive(Default)]
struct Notes(Mutex<Vec<String>>);

impl Report for Notes {
    fn note(&self, text: &str) {
        self.0.lock().unwrap().push(text.into());
    }

    fn progress(&self, _: &str, _: u64, _: u64) {}
}

fn matmul(rig: &Rig, m: usize) -> Product {
    let shape = ShapeCase {
        operation: Operation::Matmul,
        format: "Q4_0".into(),
        m,
        n: 64,
        k: 512,
        experts: 1,
        used: 1,
    };
    Product::from_case(&shape, &rig.specs).unwrap()
}

/// Each entry has the tokens of a [`matmul`], its variant, and any further line.
fn pinning(folder: &Path, effort: Effort, entries: &[(usize, &str, &str)]) -> TuneOptions {
    let entry = |(m, variant, more): &(usize, &str, &str)| {
        format!(
            "[[shape]]\nproduct = 'matmul Q4_0 m={m} n=64 k=512'\nvariant = '{variant}'\n\
             effort = 'quick'\nsource = ''\naxes = {{ slices = 2 }}\n{more}\n"
        )
    };
    let head = "version = 1\ngpu = ''\narch = ''\ncompiler = ''\n";
    let path = folder.join("pinned.toml");
    std::fs::write(
        &path,
        head.to_owned() + &String::from_iter(entries.iter().map(entry)),
    )
    .unwrap();
    TuneOptions {
        pinned: Some(Profile::read(&path).unwrap()),
        ..options(effort)
    }
}

/// For `m` tokens, in the order of the kernel that `options` give one token.
fn twin(rig: &Rig, options: &TuneOptions, cache: &Path, m: usize) -> Result<Compiled> {
    let mut tuner = rig.tuner(options, cache);
    let narrow = Product {
        in_model: true,
        ..matmul(rig, 1)
    };
    let (_, anchor) = tuner.choose(&[&narrow])?.remove(0);
    Ok(tuner
        .twins(&[(&matmul(rig, m), &anchor)])?
        .remove(0)
        .unwrap())
}

/// By this clock, each graph is faster than the one recorded before, so any further pace would win.
#[test]
fn a_twin_that_a_profile_names_keeps_its_pace() {
    static NEXT: AtomicU32 = AtomicU32::new(1 << 30);
    let clocked = Clocked::new(|_| {
        let halved = NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |it| Some(it / 2));
        halved.unwrap().into()
    });
    let rig = Rig::new(Specs::load(None).unwrap(), Rc::new(clocked));
    let folder = tempfile::tempdir().unwrap();
    let pace = |entries: &[_]| {
        let options = pinning(folder.path(), Effort::Quick, entries);
        twin(&rig, &options, folder.path(), 4)
            .unwrap()
            .pace
            .to_string()
    };
    let pinned = "pace = { release = 'start', prefetch_mb = 6 }";
    let entries = [(1, "dp4a", ""), (4, "dp4a", pinned)];
    assert_eq!(pace(&entries), " release=start prefetch_mb=6");
    // The file leaves nothing in the cache, and what is there does not override it.
    assert_ne!(pace(&entries[..1]), " release=start prefetch_mb=6");
    assert_eq!(pace(&entries), " release=start prefetch_mb=6");
}

#[test]
fn a_wrong_twin_is_an_error_only_if_it_is_pinned_or_forced() {
    let (folder, built_in) = (tempfile::tempdir().unwrap(), Specs::load(None).unwrap());
    let write = |name: &str, text: String| {
        let path = folder.path().join("specs").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    };
    let spec = (built_in.variant("mma_wide").unwrap().text)
        .replace("\"mma_wide\"", "'faulty'")
        .replace("cores/gemm.cu.tera", "faulty.tera");
    write("variants/faulty.toml", spec);
    let core = &built_in.templates()["cores/gemm.cu.tera"];
    let core = core.replace("strands.add(", "if (turn > 0) strands.add(");
    write("templates/cuda/faulty.tera", core);
    let specs = Specs::load(Some(&folder.path().join("specs"))).unwrap();
    let rig = Rig::new(specs, Rc::new(Clocked::new(|_| 1.0)));
    let (cache, entries) = (folder.path(), [(1, "mma", ""), (8, "faulty", "")]);
    let failure = |options| twin(&rig, options, cache, 8).err().map(|it| it.to_string());

    let pinned = pinning(cache, Effort::Quick, &entries);
    assert!(failure(&pinned).unwrap().contains("which is wrong here"));
    let mut open = pinning(cache, Effort::Quick, &entries[..1]);
    assert_eq!(twin(&rig, &open, cache, 8).unwrap().order, "mma slices=2");
    // The winner that is now stored does not stand in for it.
    (open.forced).insert(Operation::Matmul, rig.specs.variant("faulty").unwrap());
    assert!(failure(&open).unwrap().contains("gives the right result"));
}

/// Profiles of version 1 may give a weight another order for each width.
#[test]
fn a_profiles_narrowest_entry_sets_the_order() {
    let (rig, folder) = (Rig::emulated(), tempfile::tempdir().unwrap());
    let options = pinning(
        folder.path(),
        Effort::Off,
        &[(4, "dp4a", ""), (8, "mma", "")],
    );
    let products = [1, 4, 8].map(|m| matmul(&rig, m));
    let (notes, problems) = (Notes::default(), erased(&products));
    let mut tuner = rig.tuner(&options, folder.path());
    tuner.report = &notes;
    assert_eq!(tuner.space.anchor(&problems), 1);
    let (_, anchor) = tuner.choose(&problems[1..2]).unwrap().remove(0);
    let twin = tuner.twins(&[(problems[2], &anchor)]).unwrap().remove(0);
    assert_eq!(twin.unwrap().order, "dp4a slices=2");
    let notes = notes.0.lock().unwrap();
    assert!(
        notes.iter().any(|it| it.contains("does not sum as")),
        "{notes:?}"
    );
}
