//! Runs the binary in a folder of its own.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{self, Gguf, VOCABULARY};

/// A folder to run in, which holds a model as `tiny.gguf`.
pub struct Workspace(pub TempDir);

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Workspace {
    pub fn with(model: &Gguf) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        model.write(workspace.path("tiny.gguf"));
        workspace
    }

    /// With a model that has no stop token, so that `-n` decides an answer's length.
    pub fn new() -> Self {
        Self::with(&endless())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is split at spaces, except between single quotes.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
        for (index, part) in line.split('\'').enumerate() {
            match index % 2 {
                0 => command.args(part.split_whitespace()),
                _ => command.arg(part),
            };
        }
        let runs_a_model = !["tokenize", "inspect", "specs", "gen", "quantize"]
            .iter()
            .any(|it| line.starts_with(it));
        if runs_a_model && !line.contains("--device") {
            command.args(["--device", "cpu"]);
        }
        command.arg("--offline").current_dir(&self.0);
        command.env("KGEN_CACHE", self.path("cache"));
        command
    }

    pub fn kgen(&self, line: &str) -> Outcome {
        self.command(line).output().unwrap().into()
    }

    pub fn kgen_with_input(&self, line: &str, input: &str) -> Outcome {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(input.as_bytes()).unwrap();
        drop(writer);
        self.command(line).stdin(reader).output().unwrap().into()
    }

    pub fn logits(&self, arguments: &str) -> Vec<f32> {
        let outcome = self.kgen(&format!("logits {arguments} --out logits"));
        assert_eq!(outcome.succeeded().stdout, "");
        let bytes = fs::read(self.path("logits")).unwrap();
        let values = bytes.chunks(4).map(|value| value.try_into().unwrap());
        values.map(f32::from_le_bytes).collect()
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn noted(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in {}", self.stderr);
        self
    }

    /// One error, which mentions `cause`, and no result.
    #[track_caller]
    pub fn failed(self, status: i32, cause: &str) {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        let errors = self.stderr.lines().filter(|l| l.starts_with("error: "));
        assert_eq!(errors.count(), 1, "{}", self.stderr);
        assert_eq!(self.noted(cause).stdout, "");
    }

    pub fn json_lines(&self) -> Vec<Value> {
        let lines = self.stdout.lines();
        lines.map(|line| line.parse().unwrap()).collect()
    }
}

pub fn endless() -> Gguf {
    let mut model = support::llama();
    let mut types = vec![1_u32; VOCABULARY - 3];
    types.resize(VOCABULARY, 4);
    model.set("tokenizer.ggml.token_type", types);
    model.metadata.remove("tokenizer.ggml.eos_token_id");
    model
}
