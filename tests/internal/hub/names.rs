//! What people type and paste to name a model.

use super::{COMMIT, HubName, Mock, assert_error, open, support};
use crate::checkpoint::hub::Pick;
use crate::error::Result;

fn of_model(model: &str) -> Result<Option<HubName>> {
    HubName::of_model(model, "https://mirror.example/hub")
}

#[test]
fn names_and_addresses_lead_to_a_repository() {
    let (tag, file) = (
        |it: &str| Pick::Tag(it.into()),
        |it: &str| Pick::File(it.into()),
    );
    for (model, revision, pick) in [
        ("o/r", "main", Pick::Default),
        ("hf:o/r", "main", Pick::Default),
        ("o/r:Q4_K_M", "main", tag("Q4_K_M")),
        ("o/r:m.gguf", "main", tag("m.gguf")),
        ("hf.co/o/r:Q8_0", "main", tag("Q8_0")),
        ("hf://o/r/m.gguf", "main", file("m.gguf")),
        ("https://huggingface.co/o/r/#usage", "main", Pick::Default),
        ("hf:https://huggingface.co/o/r", "main", Pick::Default),
        ("https://mirror.example/hub/o/r", "main", Pick::Default),
        ("huggingface.co/o/r/tree/v2", "v2", Pick::Default),
        ("hf.co/o/r/tree/main/Q8_0", "main", tag("Q8_0")),
        ("hf.co/o/r/blob/main/config.json", "main", Pick::Default),
        (
            "hf.co/o/r/resolve/v2/a/m.gguf?download=true",
            "v2",
            file("a/m.gguf"),
        ),
        (
            "hf.co/o/r?show_file_info=a%2Fm.gguf",
            "main",
            file("a/m.gguf"),
        ),
    ] {
        let expected = HubName {
            repository: "o/r".into(),
            revision: revision.into(),
            pick,
        };
        assert_eq!(of_model(model).unwrap(), Some(expected), "{model}");
    }
}

#[test]
fn paths_stay_paths_and_bad_names_are_refused() {
    for path in [
        "src/cli",
        "tiny",
        "./o/r",
        "/o/r",
        "../r",
        "a/b/c",
        "o/r/",
        "o/m.gguf",
        "a/b/m.gguf",
    ] {
        assert_eq!(of_model(path).unwrap(), None, "{path}");
    }
    assert!(of_model("hf:src/cli").unwrap().is_some());
    for name in [
        "hf:tiny",
        "hf:owner/..",
        "hf:a/b/c",
        "hf:owner/",
        "hf:owner/tiny:",
        "hf.co/datasets/o/r",
        "hf.co/o/r/blob/../m.gguf",
        "hf.co/o/r?show_file_info=..%2Fm.gguf",
    ] {
        assert_error(of_model(name), "hf:owner/repo");
    }
    assert_error(of_model("https://example.org/m.gguf"), "not on the hub");
}

#[test]
fn the_address_of_any_shard_fetches_all_without_a_list() {
    for revision in ["main", "v2", COMMIT] {
        let mock = Mock::with_ggufs(&["tiny-q8_0.gguf"]);
        support::llama().write_shards(mock.source.path().join("tiny"), 3);
        let first = mock.fetch_tagged(&format!("/blob/{revision}/tiny-00002-of-00003.gguf"));
        assert!(open(first.unwrap()).is_ok());
        let requests = &mock.state.lock().unwrap().hub_requests;
        assert!(requests[0].contains(&format!("/resolve/{revision}/")));
        assert!(!requests.iter().any(|it| it.contains("/api/")));
    }
}
