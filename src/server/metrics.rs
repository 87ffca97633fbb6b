//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;

use crate::engine::Statistics;
use crate::host::resident_bytes;

/// `responses` counts the requests for an answer, by their HTTP status.
pub fn render(engine: &Statistics, responses: &BTreeMap<u16, u64>) -> String {
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: &[(String, u64)]| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        text += &format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n");
        for (labels, value) in samples {
            text += &format!("{name}{labels} {value}\n");
        }
    };
    let state = |name, value: usize| (format!("{{state=\"{name}\"}}"), value as u64);
    let plain = |value: usize| [(String::new(), value as u64)];
    let by_status = |(status, &count)| (format!("{{status=\"{status}\"}}"), count);

    let responses: Vec<_> = responses.iter().map(by_status).collect();
    family("kgen_responses_total", "Requests for an answer", &responses);
    let requests = [
        state("running", engine.running),
        state("swapped", engine.swapped),
        state("waiting", engine.waiting),
    ];
    family("kgen_requests", "Requests in the engine", &requests);
    let pages = [
        state("free", engine.free_pages),
        state("cached", engine.cached_pages),
        state("active", engine.active_pages),
    ];
    family("kgen_kv_pages", "Pages of 64 positions", &pages);
    for (name, help, value) in [
        ("captures", "States in the prefix cache", engine.captures),
        (
            "prompt_tokens_total",
            "Tokens of prompts",
            engine.prompt_tokens,
        ),
        (
            "cached_tokens_total",
            "Tokens of prompts that were not computed",
            engine.cached_tokens,
        ),
        (
            "generated_tokens_total",
            "Tokens generated",
            engine.generated_tokens,
        ),
        ("swaps_total", "Requests copied to the host", engine.swaps),
        ("decode_steps_total", "Batches decoded", engine.decode_steps),
        (
            "draft_tokens_total",
            "Draft tokens verified",
            engine.drafts.verified,
        ),
        (
            "accepted_tokens_total",
            "Draft tokens accepted",
            engine.drafts.accepted,
        ),
    ] {
        family(&format!("kgen_{name}"), help, &plain(value));
    }
    if let Some(bytes) = resident_bytes() {
        family(
            "process_resident_memory_bytes",
            "Host memory in use",
            &plain(bytes),
        );
    }
    text
}
