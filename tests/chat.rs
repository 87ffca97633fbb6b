//! The chat of the real binary, through a pseudo-terminal and through a pipe.
#![cfg(unix)]

mod support;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{ptr, thread};

use support::VOCABULARY;
use tempfile::TempDir;

/// Only a test that has failed waits so long.
const PATIENCE: Duration = Duration::from_secs(120);
/// The editor turns bracketed paste on once it takes keys one by one.
const READY: &str = "\x1b[?2004h";

/// The prompt is the system's message and the last, so that a long chat costs nothing. The message
/// `show` is refused with the whole chat in it: each message of the user's or the system's, and each
/// answer's presence.
const TEMPLATE: &str = "{% if messages[-1].content == 'show' %}{% set it = namespace(all=[]) %}\
    {% for m in messages[:-1] %}\
    {% set it.all = it.all + [m.content | length > 0 if m.role == 'assistant' else m.content] %}\
    {% endfor %}{{ raise_exception('chat=' ~ it.all | tojson ~ '=end') }}{% endif %}\
    {% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}\
    {% if messages[-1].content == 'slow' %}{{ 'x' * 60000 }}{% endif %}\
    {{ messages[-1].content[:20] }}";

/// A model that never stops by itself, with no card in sight.
fn kgen(template: &str, flags: &str) -> (Command, TempDir) {
    let (mut model, folder) = (support::llama(), tempfile::tempdir().unwrap());
    model.set("tokenizer.ggml.token_type", vec![1_u32; VOCABULARY]);
    model.set("tokenizer.chat_template", template);
    model.metadata.remove("tokenizer.ggml.eos_token_id");
    model.write(folder.path().join("tiny.gguf"));
    let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
    command.args("run tiny.gguf --threads 1 --seed 1".split(' '));
    command.args(flags.split(' ')).current_dir(&folder);
    command.env("CUDA_VISIBLE_DEVICES", "").env("TERM", "xterm");
    (command, folder)
}

struct Terminal {
    child: Child,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl Terminal {
    /// Gives `command` a controlling terminal, so that Ctrl-C becomes a signal as it does for a user.
    fn start(mut command: Command, stdout: Option<File>) -> Self {
        let (mut near, mut far) = (0, 0);
        // SAFETY: `openpty` gives two new descriptors, and the rest of its arguments may be null.
        let (keyboard, far) = unsafe {
            let status = libc::openpty(
                &mut near,
                &mut far,
                ptr::null_mut(),
                ptr::null_mut(),
                ptr::null_mut(),
            );
            assert_eq!(status, 0);
            for descriptor in [near, far] {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            (File::from_raw_fd(near), File::from_raw_fd(far))
        };
        let copy = || far.try_clone().unwrap();
        (command.stdin(copy()).stderr(copy())).stdout(stdout.unwrap_or_else(copy));
        // SAFETY: these calls may be made between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                match libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY as _, 0) >= 0 {
                    true => Ok(()),
                    false => Err(io::Error::last_os_error()),
                }
            })
        };
        let child = command.args(["--device", "cpu"]).spawn().unwrap();
        let ((sender, screen), mut display) = (mpsc::channel(), keyboard.try_clone().unwrap());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = display.read(&mut bytes) {
                sender.send(bytes[..count].to_vec()).ok();
            }
        });
        let unread = Vec::new();
        let mut terminal = Self {
            child,
            keyboard,
            screen,
            unread,
        };
        terminal.until(READY);
        terminal
    }

    #[track_caller]
    fn receive(&mut self, awaited: &str) {
        match self.screen.recv_timeout(PATIENCE) {
            Ok(bytes) => self.unread.extend(bytes),
            Err(_) => panic!(
                "no {awaited:?} in {:?}",
                String::from_utf8_lossy(&self.unread)
            ),
        }
    }

    /// What is shown up to `text`.
    #[track_caller]
    fn until(&mut self, text: &str) -> String {
        loop {
            if let Some(at) = (self.unread.windows(text.len())).position(|it| it == text.as_bytes())
            {
                let shown = Vec::from_iter(self.unread.drain(..at + text.len()));
                return String::from_utf8_lossy(&shown[..at]).into_owned();
            }
            self.receive(text);
        }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// What is shown up to the next prompt.
    #[track_caller]
    fn enter(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.until(READY)
    }

    /// As JSON, from [`TEMPLATE`].
    #[track_caller]
    fn chat(&mut self) -> serde_json::Value {
        let shown = self.enter("show");
        let (_, rest) = shown.split_once("chat=").expect(&shown);
        rest.split_once("=end").unwrap().0.parse().unwrap()
    }

    #[track_caller]
    fn leave(mut self, keys: &str) {
        self.press(keys);
        assert_eq!(self.child.wait().unwrap().code(), Some(0));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn pasted(text: &str) -> String {
    format!("\x1b[200~{text}\x1b[201~")
}

#[test]
fn messages_are_edited_recalled_and_pasted() {
    let (command, _folder) = kgen(TEMPLATE, "-n 8 --system brief");
    let mut terminal = Terminal::start(command, None);
    let long = "0123456789".repeat(800);
    for keys in [
        // Left twice, a letter, End, and Backspace over a wide character.
        "helo語\x1b[D\x1b[Dl\x1b[F\x7f",
        "\x1b[A again",
        &pasted(&long),
        &long,
        &pasted("one\r\ttwo\r/exit"),
        "a\x1b\r\tb",
        "/usr/bin holds what?",
    ] {
        assert!(terminal.enter(keys).contains("generated: 8 tokens"));
    }
    let expected = serde_json::json!([
        "brief",
        "hello",
        true,
        "hello again",
        true,
        long,
        true,
        long,
        true,
        "one\n\ttwo\n/exit",
        true,
        "a\n\tb",
        true,
        "/usr/bin holds what?",
        true,
    ]);
    assert_eq!(terminal.chat(), expected);

    assert!(terminal.enter("/help").contains("/clear "));
    assert!(terminal.enter("/bye").contains("/bye is no command"));
    assert!(!terminal.enter(" ").contains("generated"));
    assert_eq!(terminal.chat(), expected);
    terminal.enter("/clear");
    assert_eq!(terminal.chat(), serde_json::json!(["brief"]));
    terminal.leave("/exit\r");
}

#[test]
fn ctrl_c_stops_an_answer_and_keeps_the_chat() {
    let (command, _folder) = kgen(TEMPLATE, "--ctx 100000");
    let mut terminal = Terminal::start(command, None);
    for question in ["first", "second"] {
        terminal.press(&format!("{question}\r"));
        terminal.until("\x1b[?2004l");
        while terminal.unread.len() < 100 {
            terminal.receive("an answer");
        }
        terminal.press("\x03");
        assert!(terminal.until(READY).contains("the answer was stopped"));
    }
    terminal.press("slow\r");
    terminal.until("reading the prompt");
    terminal.press("\x03");
    assert!(terminal.until(READY).contains("the answer was stopped"));
    terminal.press("never sent\x03");
    assert!(terminal.until(READY).contains("Ctrl-D ends the chat"));
    assert_eq!(
        terminal.chat(),
        serde_json::json!(["first", true, "second", true])
    );
    terminal.leave("\x04");
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_a_message_that_cannot_fit_drops_none() {
    // Each of the user's or the system's digits is a token, and answers take none.
    let (start, _) = TEMPLATE.split_once("{% if messages[0].role").unwrap();
    let rest = "{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}";
    let (command, folder) = kgen(&format!("{start}{rest}"), "-n 8 --ctx 64 --system 00");
    let log = folder.path().join("log");
    let mut terminal = Terminal::start(command, Some(File::create(&log).unwrap()));
    let message = |digit: u8| digit.to_string().repeat(10);
    for digit in 1..=5 {
        assert!(!terminal.enter(&message(digit)).contains("dropped"));
    }
    let refusal = terminal.enter(&"9".repeat(70));
    assert!(refusal.contains("not sent: the prompt has 72 tokens"));
    let shown = terminal.enter(&message(6));
    assert!(
        shown.contains("the oldest 3 of 5 turns were dropped"),
        "{shown}"
    );
    let expected = serde_json::json!(["00", message(4), true, message(5), true, message(6), true]);
    assert_eq!(terminal.chat(), expected);
    terminal.leave("\x04");
    let answers = fs::read_to_string(log).unwrap();
    assert!(answers.lines().count() >= 6 && !answers.contains(&message(1)));
}

#[test]
fn a_pipe_gives_a_turn_for_each_line_and_the_start_shows_no_fault() {
    let (mut command, _folder) = kgen(support::CHAT_TEMPLATE, "-n 4 --ctx 200");
    let (reader, mut writer) = io::pipe().unwrap();
    write!(writer, "/exit\n\n{}", "and then?\r\n".repeat(5)).unwrap();
    drop(writer);
    command.stdin(reader).stdout(Stdio::null());
    let output = command.env_remove("XDG_RUNTIME_DIR").output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{notes}");
    assert_eq!(notes.matches("generated: 4 tokens").count(), 6, "{notes}");
    assert!(notes.contains("turns were dropped"), "{notes}");
    for word in ["error", "not found", "install", "cannot"] {
        assert!(!notes.contains(word), "{notes}");
    }
}
