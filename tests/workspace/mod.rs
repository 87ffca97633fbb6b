//! The real binary, in a folder of its own.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

pub struct Workspace(pub TempDir);

impl Workspace {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Self(folder)
    }

    /// With any card hidden.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
        command.args(&shlex::split(line).unwrap()[1..]);
        command.env("CUDA_VISIBLE_DEVICES", "").current_dir(&self.0);
        command
    }

    #[track_caller]
    pub fn expect(&self, line: &str, status: i32) -> String {
        printed(&mut self.command(line), status)
    }
}

#[track_caller]
pub fn printed(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{text}");
    text
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
