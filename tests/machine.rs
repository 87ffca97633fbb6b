//! The real binary and the machine around it: the cache, `doctor`, signals, full disks and terminals.
#![cfg(unix)]

#[cfg(target_os = "linux")]
mod drivers;
mod support;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use tempfile::tempdir;

const COMPILE: &str = "tune --arch sm_80 --format Q4_0 --shape 1,64,512 --tune off";

/// Runs in `folder`, which also holds the cache, after the shell's `setup`. No card is in sight.
fn kgen(folder: &Path, setup: &str, line: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!("{setup}\nexec \"$0\" {line}");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_kgen")]);
    command
        .current_dir(folder)
        .env("KGEN_CACHE", folder.join("my cache"));
    command
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("VK_ICD_FILENAMES", "/dev/null");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn expect(output: std::io::Result<Output>, status: i32) -> String {
    let output = output.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{text}");
    text
}

/// Points an empty cache's user to the NVRTC of the usual cache, if that is where it is.
fn with_nvrtc() -> String {
    let usual = |line: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
        expect(
            command
                .args(line.split(' '))
                .env("CUDA_VISIBLE_DEVICES", "")
                .output(),
            0,
        )
    };
    usual(COMPILE);
    let root = Path::new(usual("cache").lines().next().unwrap()).join("nvrtc-13.0.88/nvidia/cu13");
    match root.exists() {
        true => format!("export CUDA_HOME='{}'", root.display()),
        false => String::new(),
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn workspace(model: &support::Gguf) -> tempfile::TempDir {
    let folder = tempdir().unwrap();
    model.write(folder.path().join("tiny.gguf"));
    folder
}

#[test]
fn sixteen_processes_and_one_killed_in_a_write_leave_a_working_cache() {
    let (folder, nvrtc) = (tempdir().unwrap(), with_nvrtc());
    let start = |limit: &str, line: &str| {
        kgen(folder.path(), &format!("{nvrtc}\n{limit}"), line)
            .spawn()
            .unwrap()
    };
    let other = COMPILE.replace("Q4_0", "Q8_0");
    // The system kills a process whose file grows past its limit.
    let doomed = start("ulimit -c 0; ulimit -f 2", &other);
    for child in Vec::from_iter((1..16).map(|_| start("", COMPILE))) {
        expect(child.wait_with_output(), 0);
    }
    assert_eq!(
        doomed.wait_with_output().unwrap().status.signal(),
        Some(libc::SIGXFSZ)
    );
    let compiles =
        |line| expect(start("", line).wait_with_output(), 0).contains("compiled 1 kernel");
    assert_eq!(
        [COMPILE, &other, &other].map(compiles),
        [false, true, false]
    );
}

#[test]
fn the_cache_is_listed_capped_and_cleared_and_other_files_stay() {
    let (folder, nvrtc) = (tempdir().unwrap(), with_nvrtc());
    let run = |setup: &str, line: &str, status| {
        expect(
            kgen(folder.path(), &format!("{nvrtc}\n{setup}"), line).output(),
            status,
        )
    };
    let cache = folder.path().join("my cache");
    let cubins = cache.join("cubins/sm_80");
    fs::create_dir_all(&cubins).unwrap();
    fs::write(cache.join("notes.txt"), "mine").unwrap();
    run("", &COMPILE.replace("Q4_0", "Q8_0"), 0);
    let old = files_in(&cubins)[0].with_extension("cubin");
    fs::write(&old, vec![0; 999_999]).unwrap();
    run("export KGEN_CACHE_MB=1", COMPILE, 0);
    assert!(files_in(&cubins).len() == 2 && !old.exists());
    assert!(run("", "cache --clear profiles", 0).contains("kernels        2 files"));
    assert!(run("", "cache --clear", 0).contains("kernels        0 files"));
    assert_eq!(files_in(&cache), [cache.join("notes.txt")]);
    assert!(run("export KGEN_CACHE_MB=2GB", "cache", 2).contains("a number of megabytes"));
}

#[test]
fn doctor_names_what_is_missing_and_fails_on_what_is_broken() {
    let folder = workspace(&support::llama());
    fs::write(folder.path().join("my cache"), "a file").unwrap();
    let report = expect(kgen(folder.path(), "", "doctor").output(), 1);
    for line in [
        "cache    FAILED",
        "set KGEN_CACHE",
        "adapter  none",
        "driver ",
    ] {
        assert!(report.contains(line), "{report}");
    }
    assert!(!report.contains(" ok "), "{report}");
    let report = expect(kgen(folder.path(), "", "doctor --device wgpu").output(), 1);
    assert!(report.contains("adapter  FAILED"), "{report}");
    let refusal = expect(
        kgen(folder.path(), "", "doctor --model tiny.gguf").output(),
        1,
    );
    assert!(refusal.contains("NVIDIA driver"), "{refusal}");
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let script = expect(
            kgen(Path::new("."), "", &format!("completions {shell}")).output(),
            0,
        );
        assert!(script.contains("gpu-memory"));
    }
}

#[test]
fn a_full_disk_is_reported_and_leaves_no_part_of_a_file() {
    let folder = workspace(&support::llama());
    for line in [
        "quantize tiny.gguf --format Q8_0 -o out",
        "logits tiny.gguf --tokens 1,2,3 --out out",
        "gen --out out",
    ] {
        let output = kgen(folder.path(), "trap '' XFSZ; ulimit -f 1", line).output();
        assert!(
            expect(output, 1).contains("error: cannot write out"),
            "{line}"
        );
        assert_eq!(files_in(folder.path()).len(), 1, "{line}");
    }
}

#[test]
fn a_signal_leaves_no_part_of_a_file() {
    let folder = workspace(&support::llama());
    let line = format!(
        "logits tiny.gguf --device cpu --out out --tokens 1{}",
        ",1".repeat(50_000)
    );
    let has_begun = |path: &PathBuf| {
        !path.ends_with("tiny.gguf") && path.metadata().is_ok_and(|it| it.len() > 0)
    };
    // A signal that is ignored, as under nohup, stays so.
    for (ignored, signals) in [
        (None, &[libc::SIGINT][..]),
        (None, &[libc::SIGTERM]),
        (None, &[libc::SIGHUP]),
        (Some(libc::SIGHUP), &[libc::SIGHUP, libc::SIGTERM]),
    ] {
        let mut command = kgen(folder.path(), "", &line);
        // SAFETY: `signal` may be called between fork and exec.
        unsafe {
            command.pre_exec(move || {
                for &number in signals {
                    libc::signal(number, libc::SIG_DFL);
                }
                ignored.map(|number| libc::signal(number, libc::SIG_IGN));
                Ok(())
            })
        };
        let child = command.spawn().unwrap();
        for _ in (0..6000).take_while(|_| !files_in(folder.path()).iter().any(has_begun)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        for &number in signals {
            // SAFETY: the child has not been waited for, so the id is still its own.
            assert_eq!(unsafe { libc::kill(child.id() as i32, number) }, 0);
            std::thread::sleep(Duration::from_millis(100));
        }
        expect(child.wait_with_output(), 128 + signals.last().unwrap());
        assert_eq!(files_in(folder.path()).len(), 1);
    }
}

#[test]
fn an_output_follows_links_and_keeps_its_mode() {
    let folder = workspace(&support::llama());
    let path = |name: &str| folder.path().join(name);
    let write = |setup, out: &str, status| {
        let line = format!("quantize tiny.gguf --format Q8_0 -o {out}");
        expect(kgen(folder.path(), setup, &line).output(), status)
    };
    write(
        "mkdir disk; ln -s disk/near far; ln -s new disk/near",
        "far",
        0,
    );
    assert!(path("far").is_symlink() && path("disk/near").is_symlink());
    assert!(fs::read(path("disk/new")).unwrap().starts_with(b"GGUF"));
    for (umask, mode) in [("umask 022", 0o600), ("umask 077", 0o664)] {
        fs::set_permissions(path("disk/new"), fs::Permissions::from_mode(mode)).unwrap();
        write(umask, "far", 0);
        assert_eq!(path("far").metadata().unwrap().mode() & 0o777, mode);
    }
    assert!(write("ln -s loop loop", "loop", 1).contains("in a circle"));
}

#[test]
fn nothing_is_printed_into_an_output() {
    let folder = workspace(&support::llama());
    let read = |name: &str| fs::read(folder.path().join(name)).unwrap();
    let write = |out: &str| {
        let line = format!("quantize tiny.gguf --format Q8_0 -o {out}");
        kgen(folder.path(), "", &line).output()
    };
    // A link like /dev/stdout, which root could replace for the whole machine if this went wrong.
    let link = folder.path().join("stdout");
    std::os::unix::fs::symlink("/dev/fd/1", &link).unwrap();
    expect(write("plain"), 0);
    let piped = write("stdout").unwrap();
    assert!(piped.stdout == read("plain"));
    assert!(String::from_utf8_lossy(&piped.stderr).contains("RMS error"));
    for (out, file) in [("stdout >a", "a"), ("b >b", "b")] {
        expect(write(out), 0);
        assert!(read(file) == read("plain"), "{out}");
    }
    expect(write("stdout >>a"), 0);
    assert!(read("a") == read("plain").repeat(2));
    assert!(expect(write("stdout 2>&1"), 2).contains("would end up in the output"));
    expect(write("/dev/null >/dev/null 2>&1"), 0);
    assert!(link.is_symlink());
}

#[test]
fn quantize_refuses_what_is_not_finite_in_a_tensor_that_it_copies() {
    for (name, format, value) in [
        ("blk.1.ffn_norm.weight", "Q8_0", f32::NAN),
        ("blk.1.ffn_norm.weight", "Q8_0", f32::INFINITY),
        ("output.weight", "F16", f32::NAN),
    ] {
        let mut model = support::llama();
        let tensor = model.tensor(name);
        (tensor.kind, *tensor.values.last_mut().unwrap()) = (support::Kind::F16, value);
        let folder = workspace(&model);
        let line = format!("quantize tiny.gguf --format {format} -o out");
        let text = expect(kgen(folder.path(), "", &line).output(), 1);
        assert!(text.contains(&format!("of {name} has a weight that is not finite")));
        assert_eq!(files_in(folder.path()).len(), 1);
    }
}

#[test]
fn a_model_that_changes_in_use_gives_the_same_answer_or_an_error() {
    let mut other = support::llama();
    other.tensor("token_embd.weight").values.reverse();
    let line = "run tiny.gguf --device cpu -n 8 --temp 0";
    let mut answers = Vec::new();
    for (change, status) in [
        ("true", 0),
        ("mv other.gguf tiny.gguf", 0),
        ("rm tiny.gguf", 0),
        ("cp other.gguf tiny.gguf", 1),
        (": >tiny.gguf", 1),
    ] {
        let folder = workspace(&support::llama());
        other.write(folder.path().join("other.gguf"));
        let mut command = kgen(folder.path(), "", line);
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().starts_with("loaded in")));
        let mut shell = Command::new("sh");
        expect(shell.args(["-c", change]).current_dir(&folder).output(), 0);
        writeln!(child.stdin.take().unwrap(), "hi").unwrap();
        let answer = expect(child.wait_with_output(), status);
        let is_named = notes.any(|line| line.unwrap().contains("tiny.gguf: the file was changed"));
        assert_eq!([is_named, answer.is_empty()], [status == 1; 2], "{change}");
        answers.push(answer);
    }
    assert!(answers[1] == answers[0] && answers[2] == answers[0]);
}

#[test]
fn a_models_strings_cannot_drive_the_terminal() {
    let mut model = support::llama();
    model.add("a\x1b[2J\u{9b}\x07", support::Kind::F32, &[1], vec![0.0]);
    let folder = workspace(&model);
    for (line, status) in [
        ("inspect tiny.gguf", 0),
        ("logits tiny.gguf --tokens 1 --out out", 1),
    ] {
        let text = expect(kgen(folder.path(), "", line).output(), status);
        assert!(text.contains("a\u{fffd}[2J\u{fffd}\u{fffd}"), "{text:?}");
    }
}

#[test]
fn a_template_with_a_deep_or_endless_value_never_aborts() {
    let grown = |times, list| {
        format!(
            "{{% set it = namespace(list=[]) %}}{{% for _ in range({times}) %}}\
             {{% set it.list = {list} %}}{{% endfor %}}"
        )
    };
    let stopped = (1, "template needs more than");
    for (template, (status, message)) in [
        (grown(99_999, "[it.list]") + "a", (0, "generated: 1")),
        (grown(1, "it") + "{{ it }}", stopped),
        (
            grown(60, "[it.list, it.list]") + "{{ it | tojson }}",
            stopped,
        ),
    ] {
        let mut model = support::llama();
        model.set("tokenizer.chat_template", &*template);
        let output = kgen(workspace(&model).path(), "", "run tiny.gguf -p a -n 1").output();
        let text = expect(output, status);
        assert!(text.contains(message), "{text}");
    }
}

/// `kgen serve`, until this is dropped. Its log is read only up to the port, as some supervisors do.
struct Server {
    child: std::process::Child,
    port: u16,
    _folder: tempfile::TempDir,
}

impl Server {
    fn start(model: &support::Gguf, setup: &str, flags: &str) -> Self {
        use std::io::BufRead;

        let folder = workspace(model);
        let line = format!("serve tiny.gguf --port 0 --device cpu {flags}");
        let mut child = (kgen(folder.path(), setup, &line).env_remove("KGEN_API_KEY"))
            .spawn()
            .unwrap();
        let mut lines = std::io::BufReader::new(child.stderr.as_mut().unwrap()).lines();
        let port = lines.find_map(|line| {
            let line = line.unwrap();
            line.strip_prefix("serving at http://127.0.0.1:")?
                .strip_suffix("/v1")?
                .parse()
                .ok()
        });
        let server = Self {
            port: port.unwrap(),
            child,
            _folder: folder,
        };
        while !server.ask("GET /health", "").contains("\"ok\"") {}
        server
    }

    fn send(&self, text: &str) -> std::net::TcpStream {
        let mut stream = std::net::TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        std::io::Write::write_all(&mut stream, text.as_bytes()).unwrap();
        stream
    }

    /// The whole response.
    fn ask(&self, line: &str, body: &str) -> String {
        let request = format!(
            "{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        std::io::read_to_string(self.send(&request)).unwrap()
    }

    fn chat(&self, text: &str) -> String {
        let body =
            serde_json::json!({"messages": [{"role": "user", "content": text}], "max_tokens": 8});
        self.ask("POST /v1/chat/completions", &body.to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

#[test]
fn a_runaway_template_fails_only_its_own_request() {
    let template = "{% set it = namespace() %}{% set it.self = it %}\
        {{ it if messages[0].content == 'run' else 'a' }}";
    let mut model = support::llama();
    model.set("tokenizer.chat_template", template);
    let server = Server::start(&model, "", "");
    let failure = server.chat("run");
    assert!(
        failure.contains(" 400 ") && failure.contains("more than 10 s or 1 GiB"),
        "{failure}"
    );
    assert!(server.chat("walk").contains(" 200 "));
}

#[test]
fn idle_connections_make_room_and_an_unread_log_stalls_nothing() {
    let server = Server::start(&support::llama(), "ulimit -n 64", "");
    let idle: Vec<_> = (0..80)
        .map(|it| server.send(["", "POST /v1/chat"][it % 2]))
        .collect();
    assert!(server.chat("a").contains(" 200 "));
    assert!(
        std::io::read_to_string(&idle[1])
            .unwrap_or_default()
            .is_empty()
    );
    for _ in 0..1000 {
        assert!(
            server
                .ask(&format!("GET /{}", "a".repeat(100)), "")
                .contains(" 404 ")
        );
    }
}

#[test]
fn a_server_takes_a_name_and_runs_flags_as_defaults() {
    let mut model = support::llama();
    let template = "{{ messages[0].content }}{{ ' and more' if enable_thinking }}";
    model.set("tokenizer.chat_template", template);
    let flags = "--think on --temp 2 --top-k 0 --repeat-penalty 3 --seed 5";
    let answer = Server::start(&model, "", &format!("--alias mine {flags}")).chat("a");
    let answer: serde_json::Value = answer.split_once("\r\n\r\n").unwrap().1.parse().unwrap();
    let line = format!("run tiny.gguf -p a -n 8 --device cpu {flags}");
    let run = kgen(workspace(&model).path(), "", &line).output().unwrap();
    assert_eq!(answer["model"], "mine");
    let text = String::from_utf8(run.stdout).unwrap();
    assert_eq!(
        answer["choices"][0]["message"]["content"],
        text.strip_suffix('\n').unwrap()
    );
}

#[test]
fn only_measurements_take_four_bit_activations() {
    let folder = workspace(&support::llama());
    let run = |line: &str, status| expect(kgen(folder.path(), "", line).output(), status);
    for line in ["run tiny.gguf -p a", "serve tiny.gguf --port 0"] {
        assert!(run(&format!("{line} --activations fp4"), 2).contains("costs accuracy"));
    }
    fs::write(
        folder.path().join("text"),
        "some words to be read ".repeat(4),
    )
    .unwrap();
    run("quantize tiny.gguf --format NVFP4 -o four.gguf", 0);
    let perplexity = |model, activations| {
        let text = run(
            &format!("perplexity {model} text --activations {activations}"),
            0,
        );
        text.lines().next().unwrap().to_owned()
    };
    assert_eq!(
        perplexity("tiny.gguf", "fp4"),
        perplexity("tiny.gguf", "f32")
    );
    assert_ne!(
        perplexity("four.gguf", "fp4"),
        perplexity("four.gguf", "f32")
    );
}

#[test]
fn the_cpu_reproduces_the_cost_of_fp8_and_is_no_fallback_for_it() {
    let folder = workspace(&support::llama());
    let run = |line: &str, status| expect(kgen(folder.path(), "", line).output(), status);
    assert!(run("run tiny.gguf -p a --activations fp8", 2).contains("sm_89"));
    let text = "some words to be read ".repeat(4);
    fs::write(folder.path().join("text"), text).unwrap();
    let [exact, rounded] = ["f32", "fp8"].map(|activations| {
        let line = format!("perplexity tiny.gguf text --device cpu --activations {activations}");
        let output = run(&line, 0);
        let number = output
            .split_whitespace()
            .find_map(|it| it.parse::<f64>().ok());
        number.unwrap().ln()
    });
    assert!(exact != rounded && (rounded / exact - 1.0).abs() < 0.1);
}
