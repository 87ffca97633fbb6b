//! Listing and removing what has been fetched.

use std::fs::{self, File};

use super::{Fault, Mock, REPOSITORY, assert_error, name, open, support};

impl Mock {
    fn stored(&self) -> Vec<(String, bool)> {
        let models = self.hub.stored_models().into_iter();
        models.map(|it| (it.name, it.is_whole)).collect()
    }
}

#[test]
fn a_gguf_is_removed_alone_and_the_repository_with_the_last() {
    let mock = Mock::with_ggufs(&["tiny-q4_0.gguf", "tiny-q8_0.gguf"]);
    let source = |name| mock.source.path().join(name);
    // These two share a blob.
    fs::copy(source("tiny-q4_0.gguf"), source("tiny-q4_1.gguf")).unwrap();
    support::llama().write_shards(source("tiny-f16"), 2);
    let paths = [":Q4_0", ":Q4_1", ":Q8_0", ":F16"].map(|tag| mock.fetch_tagged(tag).unwrap());
    let whole = |tag| (format!("hf:{REPOSITORY}:tiny-{tag}"), true);
    assert_eq!(mock.stored(), ["f16", "q4_0", "q4_1", "q8_0"].map(whole));

    let root = mock.hub.cache.join("models--owner--tiny");
    let blobs = || fs::read_dir(root.join("blobs")).unwrap().count();
    let remove = |tag: &str| mock.hub.remove(&name(&format!("{REPOSITORY}{tag}")));
    for tag in ["", ":Q2_K"] {
        assert_error(remove(tag), "name one of these: hf:owner/tiny:tiny-f16, ");
    }
    let size = source("tiny-q4_0.gguf").metadata().unwrap().len();
    assert_eq!(remove(":Q4_0").unwrap().bytes, size);
    assert!(!paths[0].is_symlink() && open(&paths[1]).is_ok() && blobs() == 4);
    remove(":tiny-f16").unwrap();
    remove("/blob/main/tiny-q4_1.gguf").unwrap();
    assert_eq!((mock.stored(), blobs()), (vec![whole("q8_0")], 1));
    remove("").unwrap();
    assert!(!root.exists());
    assert_error(remove(""), "has not been fetched");
}

#[test]
fn a_broken_download_is_listed_and_other_programs_files_stay() {
    let mock = Mock::new(2);
    let plain = |is_whole| [(format!("hf:{REPOSITORY}"), is_whole)];
    mock.set_fault(Fault::Stalls);
    assert_error(mock.fetch_tagged(""), "run again");
    assert_eq!(mock.stored(), plain(false));
    mock.hub.remove(&name(REPOSITORY)).unwrap();
    assert!(!mock.hub.cache.join("models--owner--tiny").exists());

    mock.set_fault(Fault::None);
    let snapshot = mock.fetch_tagged("").unwrap();
    assert_eq!(mock.stored(), plain(true));
    let lock = File::create(mock.hub.cache.join(".locks/models--owner--tiny/a.lock")).unwrap();
    lock.lock().unwrap();
    assert_error(mock.hub.remove(&name(REPOSITORY)), "being downloaded");
    lock.unlock().unwrap();

    let (foreign, linked) = (snapshot.join("model.onnx"), mock.source.path().join("mine"));
    for path in [&foreign, &linked] {
        fs::write(path, "mine").unwrap();
    }
    std::os::unix::fs::symlink(&linked, snapshot.join("chat_template.jinja")).unwrap();
    mock.hub.remove(&name(REPOSITORY)).unwrap();
    assert!(mock.stored().is_empty() && foreign.exists() && linked.exists());
    assert_eq!(
        fs::read_dir(snapshot.join("../../blobs")).unwrap().count(),
        0
    );
}
