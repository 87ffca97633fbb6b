//! NVRTC and the cubin cache.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use tempfile::tempdir;

use crate::codegen::Source;
use crate::error::Error;
use crate::jit::{self, Compiler, CompilerOptions, Cubin};
use crate::report::{Report, Silent};
use crate::spec::Arch;
use crate::whole_file::write_whole;

pub fn arch(capability: (u32, u32)) -> Arch {
    Arch {
        name: format!("sm_{}{}", capability.0, capability.1),
        capability,
        features: Vec::new(),
        shared_bytes_per_block: 48 << 10,
        typical_sms: 4,
        threads_per_multiprocessor: 1024,
        extra_registers: 0,
        fast_memory: false,
        held_to: None,
    }
}

/// Keeps all that it is told.
#[derive(Default)]
struct Transcript {
    notes: Mutex<Vec<String>>,
    progress: Mutex<Vec<(u64, u64)>>,
}

impl Report for Transcript {
    fn note(&self, message: &str) {
        self.notes.lock().unwrap().push(message.into());
    }

    fn progress(&self, _: &str, done: u64, total: u64) {
        self.progress.lock().unwrap().push((done, total));
    }
}

/// NVRTC comes from where the binary would get it, and cubins go to `cache`.
pub fn compiler(cache: &Path) -> Compiler {
    Compiler::new(nvrtc(), cache, u64::MAX)
}

fn nvrtc() -> jit::Nvrtc {
    let options = CompilerOptions {
        cache: jit::cache_folder().unwrap(),
        offline: false,
        driver_major: None,
        capability: None,
    };
    jit::find_or_install(&options, &Silent).unwrap()
}

fn source(statements: &str) -> Source {
    Source::handwritten(
        "probe",
        "constexpr int N = 64;".into(),
        format!("extern \"C\" __global__ void probe(int* data) {{ {statements} }}"),
        [32, 0],
    )
}

/// Also says whether that took a compile.
fn fetch(compiler: &Compiler, source: &Source, arch: &Arch) -> (Cubin, bool) {
    let told = Transcript::default();
    let cubin = compiler.compile(&[source], arch, &told).remove(0).unwrap();
    let compiled = !told.notes.into_inner().unwrap().is_empty();
    assert_eq!(compiled, !told.progress.into_inner().unwrap().is_empty());
    (cubin, compiled)
}

#[test]
fn a_batch_compiles_equal_sources_once_and_survives_a_bad_one() {
    let cache = tempdir().unwrap();
    let plain = source("data[0] = N;");
    let bad = source("data[0] = undeclared_name;");
    let spilling = source("int a[N] = {}; a[data[0]] = 1; data[1] = a[data[2]];");
    let told = Transcript::default();
    let sources = [&plain, &bad, &spilling, &plain.clone()];
    let results = compiler(cache.path()).compile(&sources, &arch((9, 0)), &told);

    let [Ok(first), Err(Error::Compile(log)), Ok(spills), Ok(last)] = &results[..] else {
        panic!("{results:?}");
    };
    assert_eq!(first, last);
    assert!(first.image.starts_with(b"\x7fELF"));
    assert_eq!(fs::read(&first.path).unwrap(), first.image);
    assert!((1..32).contains(&first.registers));
    assert_eq!((first.spilled_bytes, spills.spilled_bytes), (0, 256));
    assert!(log.contains("undeclared_name"), "{log}");

    let notes = told.notes.into_inner().unwrap();
    assert!(matches!(&notes[..], [note] if note.starts_with("compiled 2 kernels in ")));
    assert_eq!(
        *told.progress.lock().unwrap(),
        [(0, 3), (1, 3), (2, 3), (3, 3)]
    );
}

#[test]
fn started_sources_give_the_same_results_and_only_those_taken_are_stored() {
    let (cache, other, hopper) = (tempdir().unwrap(), tempdir().unwrap(), arch((9, 0)));
    let (good, bad) = (source("data[0] = N;"), source("undeclared_name();"));
    let left = Vec::from_iter((0..50).map(|it| source(&format!("data[1] = {it};"))));
    let (ahead, told) = (compiler(cache.path()), Transcript::default());
    let all = left.iter().chain([&good, &bad, &good]);
    ahead.start(&Vec::from_iter(all), &hopper);
    let results = ahead.compile(&[&bad, &good], &hopper, &told);
    drop(ahead);

    let [Err(Error::Compile(log)), Ok(cubin)] = &results[..] else {
        panic!("{results:?}");
    };
    assert!(log.contains("undeclared_name"), "{log}");
    assert!(told.notes.into_inner().unwrap().is_empty());
    let (direct, _) = fetch(&compiler(other.path()), &good, &hopper);
    assert_eq!(cubin.image, direct.image);
    let later = compiler(cache.path());
    assert!(!fetch(&later, &good, &hopper).1 && fetch(&later, &left[0], &hopper).1);
}

#[test]
fn the_key_is_the_source_and_the_arch_but_not_the_folder() {
    let root = tempdir().unwrap();
    let (before, after) = (root.path().join("before"), root.path().join("after"));
    let (original, hopper) = (source("data[0] = N;"), arch((9, 0)));
    let (cubin, compiled) = fetch(&compiler(&before), &original, &hopper);
    assert!(compiled);

    fs::rename(before, &after).unwrap();
    let moved = compiler(&after);
    let (again, compiled) = fetch(&moved, &original, &hopper);
    assert!(!compiled);
    assert_eq!(
        (again.image, again.registers),
        (cubin.image, cubin.registers)
    );

    let other_prelude = Source {
        prelude: "constexpr int N = 65;".into(),
        ..original.clone()
    };
    assert!(fetch(&moved, &other_prelude, &hopper).1);
    assert!(fetch(&moved, &source("data[1] = N;"), &hopper).1);
    assert!(fetch(&moved, &original, &arch((8, 0))).1);
    let mut other = nvrtc();
    other.version.1 += 1;
    assert!(fetch(&Compiler::new(other, &after, u64::MAX), &original, &hopper).1);
}

#[test]
fn damaged_entries_are_rebuilt() {
    let cache = tempdir().unwrap();
    let compiler = compiler(cache.path());
    let (source, arch) = (source("data[0] = N;"), arch((9, 0)));
    let (cubin, _) = fetch(&compiler, &source, &arch);
    let sidecar = cubin.path.with_extension("json");
    let text = fs::read_to_string(&sidecar).unwrap();
    let edited = |field: &str| text.replace(&format!("{field}\":"), &format!("{field}\":1"));
    let mut flipped = cubin.image.clone();
    flipped[cubin.image.len() / 2] ^= 1;

    for (path, bytes) in [
        (&cubin.path, &cubin.image[..100]),
        (&cubin.path, &flipped),
        (&sidecar, &text.as_bytes()[..20]),
        (&sidecar, edited("registers").as_bytes()),
        (&sidecar, edited("format_version").as_bytes()),
    ] {
        fs::write(path, bytes).unwrap();
        assert_eq!(fetch(&compiler, &source, &arch), (cubin.clone(), true));
        assert!(!fetch(&compiler, &source, &arch).1);
    }
    for path in [&sidecar, &cubin.path] {
        fs::remove_file(path).unwrap();
        assert_eq!(fetch(&compiler, &source, &arch), (cubin.clone(), true));
    }
}

#[test]
fn sixteen_compilers_share_one_empty_cache() {
    let cache = tempdir().unwrap();
    let (source, arch) = (source("data[0] = N;"), arch((9, 0)));
    let fetch_anew = || fetch(&compiler(cache.path()), &source, &arch);
    let cubins = std::thread::scope(|scope| {
        let racers = [(); 16].map(|()| scope.spawn(fetch_anew));
        racers.map(|racer| racer.join().unwrap().0)
    });
    let (stored, compiled) = fetch_anew();
    assert!(!compiled);
    assert!(cubins.iter().all(|cubin| *cubin == stored));
    let files = fs::read_dir(stored.path.parent().unwrap()).unwrap();
    assert_eq!(files.count(), 2);
}

#[test]
fn an_unwritable_cache_is_announced_once() {
    // Permissions would not stop a superuser, but a file in the folder's place does.
    let obstacle = tempfile::NamedTempFile::new().unwrap();
    let compiler = compiler(obstacle.path());
    let told = Transcript::default();
    for statements in ["data[0] = 1;", "data[0] = 2;"] {
        assert!(compiler.compile(&[&source(statements)], &arch((9, 0)), &told)[0].is_ok());
    }
    let notes = told.notes.into_inner().unwrap();
    let warnings = notes.iter().filter(|note| note.contains("KGEN_CACHE"));
    assert_eq!(warnings.count(), 1, "{notes:?}");
}

#[test]
fn atomic_writes_replace_files_and_give_ordinary_permissions() {
    let folder = tempdir().unwrap();
    let (atomic, ordinary) = (folder.path().join("a/b"), folder.path().join("c"));
    write_whole(&atomic, b"the first").unwrap();
    write_whole(&atomic, b"second").unwrap();
    fs::write(&ordinary, b"").unwrap();
    assert_eq!(fs::read(&atomic).unwrap(), b"second");
    let permissions = |path: &Path| fs::metadata(path).unwrap().permissions();
    assert_eq!(permissions(&atomic), permissions(&ordinary));

    let link = folder.path().join("link");
    std::os::unix::fs::symlink(&atomic, &link).unwrap();
    write_whole(&link, b"third").unwrap();
    assert!(link.is_symlink() && fs::read(&atomic).unwrap() == b"third");
}

/// The emulator's compiler takes some C++ that NVRTC refuses, and knows no limits.
#[test]
fn every_other_operation_compiles_and_fits_from_the_smallest_card_to_the_newest() {
    for rig in ["sm_75", "sm_120a"].map(super::rig::Rig::emulating) {
        let (arch, mut problems) = (rig.generator.arch().clone(), super::operations::problems());
        problems.extend(
            super::expressions::row_shapes(2)
                .into_iter()
                .map(|it| Box::new(it) as _),
        );
        let rendered = super::operations::sources(&rig, &problems);
        let sources: std::collections::HashSet<_> =
            rendered.iter().flat_map(|it| it.kernels()).collect();
        let sources = Vec::from_iter(sources.into_iter().cloned());
        let compiler = compiler(&jit::cache_folder().unwrap());
        for (source, cubin) in
            sources
                .iter()
                .zip(compiler.compile(&Vec::from_iter(&sources), &arch, &Silent))
        {
            cubin.unwrap_or_else(|error| panic!("{error}"));
            assert!(
                source.shared_bytes <= arch.shared_bytes_per_block,
                "{}",
                source.name
            );
        }
    }
}

/// It has several passes for most gemms, and lacks the helpers that none of them calls.
#[test]
fn the_file_of_each_variant_compiles_as_a_whole() {
    let rig = super::rig::Rig::emulated();
    let format = rig.specs.format("Q4_0").unwrap();
    let drawn = rig.variants().flat_map(|variant| {
        super::products::draw_kernels(&rig, &format, variant, &variant.operations, 1).pop()
    });
    let files = Vec::from_iter(drawn.map(|(product, candidate)| {
        let source = crate::tune::Problem::render(&product, &rig.generator, &candidate).unwrap();
        Source {
            prelude: String::new(),
            body: source.to_file(),
            ..source.main().clone()
        }
    }));
    assert!(files.len() > 12 && files.iter().all(|it| !it.body.contains("fast_cos")));
    let (cache, files) = (tempdir().unwrap(), Vec::from_iter(&files));
    for cubin in compiler(cache.path()).compile(&files, rig.generator.arch(), &Silent) {
        cubin.unwrap_or_else(|error| panic!("{error}"));
    }
}
