//! A bad answer is tried again or refused, and never outlives the run that got it.

use std::fs;

use super::{COMMIT, Mock, Notes, REPOSITORY, WEIGHTS, Wanted, assert_error, name, response};

const STORE: &str = "get /model.safetensors";
const TOKENIZER: &str = "get /cache/owner/tiny/tokenizer.json";

impl Mock {
    fn script(&self, text: &'static str, answers: impl IntoIterator<Item = Vec<u8>>) {
        let script = &mut self.state.lock().unwrap().script;
        script.extend(answers.into_iter().map(|answer| (text, answer)));
    }

    /// Gives the notes.
    #[track_caller]
    fn fetch_despite_script(&self) -> String {
        let notes = Notes::default();
        (self.hub.fetch(&name(REPOSITORY), Wanted::Model, &notes)).unwrap();
        assert!(self.state.lock().unwrap().script.is_empty());
        let read = |folder: &std::path::Path| fs::read(folder.join("tokenizer.json")).unwrap();
        assert!(read(&self.fetch_whole()) == read(self.source.path()));
        notes.text()
    }
}

fn bare(status: u16) -> Vec<u8> {
    response(status, "", b"")
}

#[test]
fn each_kind_of_request_outlasts_five_faults_but_not_six() {
    // An empty answer is a connection that was closed.
    let faults = || [bare(429), bare(503), Vec::new(), bare(500), bare(408)];
    for request in ["head ", TOKENIZER, STORE] {
        let mock = Mock::new(1);
        mock.script(request, faults());
        assert_eq!(
            mock.fetch_despite_script().matches("trying again").count(),
            5
        );
    }
    let mock = Mock::with_ggufs(&["tiny-q4_0.gguf"]);
    mock.script("/api/", faults().into_iter().chain([bare(502)]));
    assert_error(
        mock.fetch_tagged(":Q4_0"),
        "502 Bad Gateway; check the network",
    );
    mock.script("/api/", faults());
    mock.fetch_tagged(":Q4_0").unwrap();
}

#[test]
fn the_hub_says_how_long_to_wait() {
    let busy = |value: &str| [response(429, &format!("retry-after: {value}\r\n"), b"")];
    let mock = Mock::new(1);
    for (value, cause) in [
        ("3600", "alone for 60 minutes"),
        ("Fri, 01 Jan 2100 00:00:00 GMT", "asks to be left alone"),
    ] {
        mock.script("head ", busy(value));
        assert_error(mock.fetch_tagged(""), cause);
    }
    mock.script(STORE, busy("1"));
    assert!(mock.fetch_despite_script().contains("trying again in 1 s"));
}

#[test]
fn a_download_asks_for_ranges_and_goes_on_while_it_gains_bytes() {
    let mock = Mock::new(1);
    let bytes = fs::read(mock.source.path().join(WEIGHTS)).unwrap();
    let cut = |start: usize| {
        let mut answer = response(206, "", &bytes[start..]);
        answer.truncate(answer.len() - (bytes.len() - start - 100));
        answer
    };
    let part = |start: usize| {
        let range = format!(
            "content-range: bytes {start}-{}/{}\r\n",
            start + 99,
            bytes.len()
        );
        response(206, &range, &bytes[start..][..100])
    };
    mock.script(STORE, (0..10).map(|index| cut(100 * index)));
    // A part that is shorter than was asked for, one that starts too early, and one too late.
    mock.script(STORE, [1000, 1050, 5000].map(part));
    mock.fetch_despite_script();
    let requests = &mock.state.lock().unwrap().store_requests;
    assert!(requests[0].contains("range: bytes=0-"));
    assert!(requests.last().unwrap().contains("range: bytes=1150-"));
}

#[test]
fn another_page_in_place_of_a_small_file_is_not_kept() {
    let mock = Mock::new(1);
    let size = fs::read(mock.source.path().join("tokenizer.json"))
        .unwrap()
        .len();
    mock.script(TOKENIZER, [response(200, "", &vec![b'x'; size])]);
    assert_error(mock.fetch_tagged(""), "it arrived damaged");
    let no_length = b"HTTP/1.1 200 Mock\r\nconnection: close\r\n\r\n<html>".to_vec();
    mock.script(TOKENIZER, [response(200, "", b"<html>"), no_length]);
    assert_eq!(mock.fetch_despite_script().matches("login page").count(), 2);
}

#[test]
fn only_the_hubs_own_word_makes_a_file_absent() {
    let mock = Mock::new(1);
    mock.script("tokenizer.json", [bare(404)]);
    assert!(
        !mock
            .fetch_tagged("")
            .unwrap()
            .join("tokenizer.json")
            .exists()
    );
    mock.fetch_despite_script();

    let mock = Mock::with_ggufs(&["tiny.gguf"]);
    mock.script("tiny.gguf", [bare(404)]);
    assert_error(mock.fetch_tagged(""), "has no tiny.gguf");
    // Nor does a wrong record keep out a file that the repository lists.
    let absent = format!("models--owner--tiny/.no_exist/{COMMIT}/tiny.gguf");
    assert!(!mock.hub.cache.join(&absent).exists());
    fs::write(mock.hub.cache.join(absent), "").unwrap();
    mock.fetch_tagged("").unwrap();
}
