//! A module of `src/` imports only those before it, so no import runs in a circle.

use std::fs;
use std::path::{Path, PathBuf};

const ORDER: [&str; 28] = [
    "error",
    "report",
    "host",
    "text_file",
    "whole_file",
    "state_digest",
    "spec",
    "checkpoint",
    "ir",
    "sampling",
    "codegen",
    "jit",
    "device",
    "kernels",
    "tune",
    "cpu",
    "ops",
    "compile",
    "quantize",
    "text",
    "model",
    "backend",
    "engine",
    "check",
    "server",
    "library",
    "cli",
    "python",
];

/// The Rust files of a module that is a file or a folder.
fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|it| files(&it.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(
            path.extension()
                .filter(|it| *it == "rs")
                .map(|_| path.into()),
        ),
    }
}

/// The name after each `crate::`. Comments may point anywhere.
fn imports(text: &str) -> impl Iterator<Item = &str> {
    let code = text.lines().filter(|it| !it.trim_start().starts_with("//"));
    let paths = code.flat_map(|line| line.split("crate::").skip(1));
    paths.filter_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

#[test]
fn imports_run_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut checked = 0;
    for (place, module) in ORDER.iter().enumerate() {
        let paths = [root.join(module), root.join(format!("{module}.rs"))];
        for file in paths
            .iter()
            .filter(|it| it.exists())
            .flat_map(|it| files(it))
        {
            for name in imports(&fs::read_to_string(&file).unwrap()) {
                let file = file.display();
                assert!(
                    ORDER[..=place].contains(&name),
                    "{file} imports `{name}`, which is not before `{module}`"
                );
            }
            checked += 1;
        }
    }
    // The two others are lib.rs and main.rs.
    assert_eq!(checked + 2, files(&root).len(), "a module is not in ORDER");
}
