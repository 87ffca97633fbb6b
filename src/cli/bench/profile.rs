//! `kgen bench MODEL --profile` and `--trace`: where a step's time goes.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::cli::console::print_to_stderr;
use crate::device::Span;
use crate::error::Result;
use crate::whole_file::write_whole;

/// The launches of one kernel, summed over a step, in microseconds.
#[derive(Default)]
struct Line<'a> {
    title: &'a str,
    variant: &'a str,
    launches: f64,
    /// From its inputs being ready to its end.
    busy: f64,
    /// From the end of the kernel before to its inputs being ready.
    gap: f64,
    /// How long before that it began, and could load weights.
    lead: f64,
}

/// Prints a table of the mean step. `bytes` gives what a launch of each product reads, by its name.
pub fn print_profile(replays: &[Vec<Span>], bytes: &HashMap<String, usize>, bandwidth: f64) {
    let share = 1.0 / replays.len() as f64;
    let between = |from: u64, to: u64| to.wrapping_sub(from) as i64 as f64 / 1e3 * share;
    let mut lines: Vec<Line> = Vec::new();
    for spans in replays {
        let mut last_end = spans.first().map_or(0, |span| span.began);
        for span in spans {
            let (title, variant) = span.source.title();
            let at = lines
                .iter()
                .position(|line| line.title == title)
                .unwrap_or_else(|| {
                    lines.push(Line {
                        title,
                        variant,
                        ..Line::default()
                    });
                    lines.len() - 1
                });
            lines[at].launches += share;
            lines[at].busy += between(span.ready, span.ended);
            lines[at].gap += between(last_end, span.ready);
            lines[at].lead += between(span.began, span.ready);
            last_end = span.ended;
        }
    }
    let mut table =
        String::from("launches  total us  busy us  gap us  lead us       MB  share  kernel\n");
    for Line {
        title,
        variant,
        launches,
        busy,
        gap,
        lead,
    } in &lines
    {
        let total = busy + gap;
        let traffic = bytes.get(*title).map_or(" ".repeat(15), |&bytes| {
            let share = bytes as f64 * launches / (total * 1e-6) / bandwidth;
            format!("{:>8.2} {:>5.0}%", bytes as f64 / 1e6, 100.0 * share)
        });
        let [busy, gap, lead] = [busy, gap, lead].map(|time| time / launches);
        table += &format!(
            "{launches:>8.0} {total:>9.1} {busy:>8.2} {gap:>7.2} {lead:>8.2} {traffic}  {title}  {variant}\n"
        );
    }
    let sum = |part: fn(&Line) -> f64| lines.iter().map(part).sum::<f64>();
    let (launches, total) = (sum(|it| it.launches), sum(|it| it.busy + it.gap));
    table += &format!(
        "{launches:>8.0} {total:>9.1}  in all, {:.1} of them in gaps\n",
        sum(|it| it.gap)
    );
    print_to_stderr(&table);
}

/// Writes one step in the Trace Event format, which Perfetto opens. Each stage is a process there.
pub fn write_trace(stages: &[&Vec<Span>], path: &Path) -> Result<()> {
    let starts = stages.iter().copied().flatten().map(|span| span.began);
    let origin = starts.min().unwrap_or(0);
    let events =
        (stages.iter().enumerate()).flat_map(|(stage, spans)| events(stage, spans, origin));
    let trace = json!({ "traceEvents": Vec::from_iter(events) });
    write_whole(path, trace.to_string().as_bytes())
}

/// Kernels overlap, so they take turns on a few tracks.
fn events(stage: usize, spans: &[Span], origin: u64) -> Vec<Value> {
    let mut tracks: Vec<u64> = Vec::new();
    let mut events = Vec::new();
    for span in spans {
        let track = tracks
            .iter()
            .position(|&free| free <= span.began)
            .unwrap_or_else(|| {
                tracks.push(0);
                tracks.len() - 1
            });
        tracks[track] = span.ended;
        let (title, variant) = span.source.title();
        for (name, from, to) in [
            ("waiting", span.began, span.ready),
            (title, span.ready, span.ended),
        ] {
            let [start, length] = [from - origin, to - from].map(|time| time as f64 / 1e3);
            events.push(json!({
                "name": name, "ph": "X", "pid": stage, "tid": track, "ts": start, "dur": length,
                "args": { "variant": variant },
            }));
        }
    }
    events
}
