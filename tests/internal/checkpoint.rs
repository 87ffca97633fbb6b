//! Reading GGUF files and safetensors folders, whole and damaged.

use std::fs;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use super::support::{self, Folder, Gguf, Kind};
use crate::checkpoint::{Checkpoint, Metadata};
use crate::error::Result;
use crate::report::{Report, Silent};
use crate::spec::Specs;

/// Keeps each note, and the name of each task that ends, as a line.
#[derive(Default)]
pub struct Notes(Mutex<String>);

impl Notes {
    pub fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

impl Report for Notes {
    fn note(&self, message: &str) {
        *self.0.lock().unwrap() += &format!("{message}\n");
    }

    fn progress(&self, task: &str, done: u64, total: u64) {
        if done == total {
            self.note(task);
        }
    }
}

pub static SPECS: LazyLock<Specs> = LazyLock::new(|| Specs::load(None).unwrap());

pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    crate::model::open(path.as_ref().to_str().unwrap(), &SPECS, true, &Silent)
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else {
        panic!("no error, where `{expected}` was expected");
    };
    assert!(error.to_string().contains(expected), "{error}");
}

fn open_bytes(bytes: &[u8]) -> Result<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tiny.gguf");
    fs::write(&path, bytes).unwrap();
    open(path)
}

fn small() -> Gguf {
    let ramp = |count| (0..count).map(|i| (i % 15 - 7) as f32).collect();
    let mut gguf = Gguf::default();
    gguf.set("name", "small")
        .set("count", 7u32)
        .set("ratio", 0.5)
        .set("flag", true)
        .set("words", vec!["a", "bc"])
        .set("ids", vec![1u32, 2])
        .set("scores", vec![1.5, 2.5])
        .add("matrix", Kind::Q4_0, &[32, 3], ramp(96))
        .add("vector", Kind::F16, &[5], ramp(5));
    gguf
}

#[test]
fn metadata_comes_back_typed() {
    let checkpoint = open_bytes(&small().to_bytes()).unwrap();
    assert_eq!(checkpoint.name(), "tiny");
    let Metadata::Gguf(metadata) = checkpoint.metadata() else {
        panic!("a GGUF file has GGUF metadata");
    };
    assert_eq!(metadata.string("name").unwrap(), Some("small"));
    assert_eq!(metadata.integer("count").unwrap(), Some(7));
    assert_eq!(metadata.float("ratio").unwrap(), Some(0.5));
    assert_eq!(metadata.boolean("flag").unwrap(), Some(true));
    assert_eq!(metadata.strings("words").unwrap().unwrap(), ["a", "bc"]);
    assert_eq!(metadata.integers("ids").unwrap().unwrap(), [1, 2]);
    assert_eq!(metadata.floats("scores").unwrap().unwrap(), [1.5, 2.5]);
    assert_eq!(metadata.integer("absent").unwrap(), None);
    let expected = "ids is an array of integers, expected a string";
    assert_error(metadata.string("ids"), expected);
}

#[test]
fn any_power_of_two_aligns() {
    for alignment in [1u32, 8, 64, 4096] {
        let bytes = small().set("general.alignment", alignment).to_bytes();
        let checkpoint = open_bytes(&bytes).unwrap();
        for (name, written) in small().tensors {
            let read = checkpoint.tensor(&name).unwrap();
            assert_eq!((&read.dims, read.to_f32()), (&written.dims, written.values));
        }
    }
    for alignment in [0u32, 3] {
        let bytes = small().set("general.alignment", alignment).to_bytes();
        assert_error(open_bytes(&bytes), "expected a power of two");
    }
}

#[test]
fn a_slice_shares_bytes_under_its_own_name() {
    let checkpoint = open_bytes(&small().to_bytes()).unwrap();
    let matrix = checkpoint.tensor("matrix").unwrap();
    let slice = matrix.slice_rows(1..3);
    assert_eq!((&*slice.name, &*slice.dims), ("matrix[1..3]", &[32, 2][..]));
    assert!(std::ptr::eq(&*slice.bytes(), &matrix.bytes()[18..]));
}

#[test]
fn a_cut_at_any_byte_is_reported_with_the_size() {
    let bytes = small().to_bytes();
    assert_error(open_bytes(&[]), "empty");
    for size in 1..bytes.len() {
        assert_error(open_bytes(&bytes[..size]), &format!("it has {size} bytes"));
    }
}

#[test]
fn a_changed_byte_gives_an_error_or_readable_tensors() {
    let whole = small().to_bytes();
    let mut refused = 0;
    for (index, byte) in (0..whole.len()).flat_map(|index| [(index, 0), (index, 0xFF)]) {
        let mut bytes = whole.clone();
        bytes[index] = byte;
        match open_bytes(&bytes) {
            Ok(checkpoint) => assert!(checkpoint.tensors().all(|it| it.to_f32().len() < 1000)),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn impossible_shapes_are_refused() {
    for (dims, expected) in [
        (vec![1 << 40, 1 << 40], "impossible shape"),
        (vec![1 << 31; 4], "impossible shape"),
        (vec![1 << 20, 1 << 20], "cut short"),
        (vec![48, 2], "blocks of 32"),
        (vec![32, 1, 1, 1, 3], "5 dimensions"),
    ] {
        let mut gguf = small();
        gguf.tensor("matrix").dims = dims;
        assert_error(open_bytes(&gguf.to_bytes()), expected);
    }
}

#[test]
fn other_files_are_recognised() {
    for (text, expected) in [
        ("\n<!DOCTYPE html><html>", "an HTML page"),
        ("version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("PK\x03\x04 an archive", "not a GGUF file"),
        ("GGUF\x01\0\0\0", "GGUF version 1"),
        ("GGUF\0\0\0\x03", "big-endian"),
    ] {
        assert_error(open_bytes(text.as_bytes()), expected);
    }
    let shard = small().set("split.count", 3u32).to_bytes();
    assert_error(open_bytes(&shard), "one of 3 shards");
    assert_error(open("no/such.gguf"), "cannot open no/such.gguf");
    assert_error(open(tempfile::tempdir().unwrap()), "holds config.json");
}

#[test]
fn every_unknown_type_is_named_at_once() {
    let mut gguf = small();
    for (name, type_id) in [("a", 200), ("b", 201), ("c", 201)] {
        gguf.add(name, Kind::Other(type_id), &[32], Vec::new());
    }
    for expected in ["type 200 (a)", "type 201 (b, c)"] {
        assert_error(open_bytes(&gguf.to_bytes()), expected);
    }
}

#[test]
fn a_folder_reads_the_same_whole_or_in_shards() {
    let mut folder = Folder::of(&support::llama());
    folder.tensors.get_mut("lm_head.weight").unwrap().kind = Kind::F16;
    for shards in [1, 3] {
        let parent = tempfile::tempdir().unwrap();
        folder.write_shards(parent.path().join("tiny-1.5"), shards);
        let checkpoint = open(parent.path().join("tiny-1.5")).unwrap();
        assert_eq!(checkpoint.name(), "tiny-1.5");
        assert_eq!(checkpoint.tensors().count(), folder.tensors.len());
        for read in checkpoint.tensors() {
            let written = &folder.tensors[&read.name];
            assert!(read.dims == written.dims && read.to_f32() == written.values);
        }
    }
}

#[test]
fn a_damaged_folder_names_the_file() {
    let directory = tempfile::tempdir().unwrap();
    Folder::of(&support::llama()).write_shards(&directory, 2);
    let shard = directory.path().join("model-00002-of-00002.safetensors");
    let bytes = fs::read(&shard).unwrap();
    for size in [3, 100] {
        fs::write(&shard, &bytes[..size]).unwrap();
        assert_error(open(&directory), &format!("it has {size} bytes"));
    }
    fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    assert_error(open(&directory), &format!("at least {}", bytes.len()));
    fs::remove_file(&shard).unwrap();
    assert_error(open(&directory), "model-00002-of-00002.safetensors");

    let index = directory.path().join("model.safetensors.index.json");
    fs::write(index, r#"{"weight_map": {"a": "../b"}}"#).unwrap();
    assert_error(open(&directory), "not a file's name");
    fs::write(directory.path().join("config.json"), "{").unwrap();
    assert_error(open(&directory), "config.json: bad JSON");
}
