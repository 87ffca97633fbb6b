//! Model files whose tensors overlap, or that change after they were opened.

use std::fs::{self, File};
use std::time::SystemTime;

use super::checkpoint::{assert_error, open};
use super::support::{self, Folder, Gguf, Kind};

#[test]
fn tensors_that_overlap_are_refused_by_name() {
    let mut gguf = Gguf::default();
    gguf.add("first", Kind::F32, &[16], vec![1.0; 16])
        .add("hollow", Kind::F32, &[0], Vec::new())
        .add("second", Kind::F32, &[16], vec![2.0; 16]);
    let mut bytes = gguf.to_bytes();
    // After the name come the rank, one dimension and the type.
    let offset = bytes.windows(6).position(|it| it == b"second").unwrap() + 6 + 4 + 8 + 4;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &bytes).unwrap();
    assert!(bytes[offset] == 64 && open(&file).is_ok());
    for start in [0, 32] {
        bytes[offset] = start;
        fs::write(&file, &bytes).unwrap();
        assert_error(open(&file), "tensors first and second overlap");
    }
}

#[test]
fn a_write_to_any_shard_of_either_kind_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let shards = support::llama().write_shards(folder.path().join("tiny"), 3);
    Folder::of(&support::llama()).write_shards(&folder, 2);
    let safetensors = folder.path().join("model-00002-of-00002.safetensors");
    for (model, file) in [(&*shards[0], &shards[2]), (folder.path(), &safetensors)] {
        // The clock of a file system may not have moved since the file was made.
        let handle = File::options().write(true).open(file).unwrap();
        handle.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let checkpoint = open(model).unwrap();
        checkpoint.watch().check().unwrap();
        fs::write(file, fs::read(file).unwrap()).unwrap();
        let expected = format!("{}: the file was changed", file.display());
        assert_error(checkpoint.watch().check(), &expected);
    }
}
