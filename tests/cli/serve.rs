//! `kgen serve` as a process.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::workspace::Workspace;

#[test]
fn serve_answers_as_run_does_and_drains_at_sigterm() {
    use std::io::{BufRead, BufReader, Read};

    let workspace = Workspace::new();
    let mut command = workspace.command("serve tiny.gguf --port 0 --draft ngram");
    let mut server = command
        .env_remove("KGEN_API_KEY")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut notes = String::new();
    let mut lines = BufReader::new(server.stderr.take().unwrap()).lines();
    let port = lines.find_map(|line| {
        let line = line.unwrap();
        notes += &line;
        let address = line.strip_prefix("serving at http://127.0.0.1:")?;
        address.strip_suffix("/v1")?.parse::<u16>().ok()
    });
    let port = port.expect(&notes);
    assert!(notes.contains("tools will be described") && notes.contains("memory plan: "));
    (workspace.kgen(&format!("serve tiny.gguf --port {port}"))).failed(1, "choose another");

    let body = json!({
        "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "seed": 3, "stream": true,
    });
    let mut stream = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    let head = format!(
        "POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {}",
        body.to_string().len()
    );
    write!(stream, "{head}\r\n\r\n{body}").unwrap();
    stream.peek(&mut [0]).unwrap();
    let kill = format!("kill -TERM {}", server.id());
    assert!(
        Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
    let mut events = String::new();
    stream.read_to_string(&mut events).unwrap();
    assert_eq!(server.wait().unwrap().code(), Some(0));

    let chunks = events
        .lines()
        .filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok());
    let text: String = chunks
        .filter_map(|chunk| Some(chunk["choices"][0]["delta"]["content"].as_str()?.to_owned()))
        .collect();
    let run = workspace.kgen("run tiny.gguf -p Hi -n 200 --seed 3");
    assert_eq!(text + "\n", run.succeeded().stdout);
}
