//! Batching and the prefix cache: exact on real models, and counted on the parrot.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::parrot::{self, CHUNK, Script};
use super::plans::GREEDY;
use super::plans::plan_of;
use super::rig::Rig;
use super::state::{on_the_cpu, on_the_device, prefilled, tokens};
use super::support::{self, END_OF_TURN, Gguf, VOCABULARY};
use crate::backend::{Capacity, Draft, PAGE, Phase};
use crate::engine::{Engine, Event, Finish, Job, JobId, Scheduler};
use crate::sampling::{Adjuster, Adjustments, MOST_ALTERNATIVES, RowLogprobs, Sampling};

const SAMPLING: Sampling = Sampling {
    temperature: 0.8,
    seed: 5,
    ..GREEDY
};

/// A job, and what it has been told.
pub struct Client {
    pub id: JobId,
    events: Receiver<Event>,
    cached: Option<usize>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<RowLogprobs>,
    prompt_logits: Vec<f32>,
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Extras {
    None,
    Logprobs,
    /// Logprobs, under a grammar that bars a token after itself. One mask in twenty comes late.
    Grammar,
}

pub fn submit_with(
    scheduler: &mut Scheduler,
    prompt: &[u32],
    change: impl FnOnce(&mut Job),
) -> Client {
    let ((sender, events), id) = (channel(), JobId::unique());
    let mut job = Job {
        id,
        prompt: prompt.to_vec(),
        sampling: SAMPLING,
        limit: None,
        adjuster: None,
        rules: None,
        alternatives: None,
        scores_prompt: false,
        ignores_stop_tokens: false,
        tell: Box::new(move |event| drop(sender.send(event))),
    };
    change(&mut job);
    scheduler.submit(job);
    Client {
        id,
        events,
        cached: None,
        tokens: Vec::new(),
        logprobs: Vec::new(),
        prompt_logits: Vec::new(),
        finish: None,
    }
}

pub fn submit(scheduler: &mut Scheduler, prompt: &[u32], limit: usize, extras: Extras) -> Client {
    let rules = |tokens: &[u32], drafts: &[u32]| {
        if fastrand::u8(..20) == 0 {
            std::thread::sleep(Duration::from_millis(8));
        }
        let without = |&token: &u32| {
            let mut mask = vec![u32::MAX; VOCABULARY.div_ceil(32)];
            mask[token as usize / 32] ^= 1 << (token % 32);
            mask
        };
        let last = tokens.last().unwrap_or(&0);
        Ok([last].into_iter().chain(drafts).map(without).collect())
    };
    submit_with(scheduler, prompt, |job| {
        job.limit = Some(limit);
        job.alternatives = (extras != Extras::None).then_some(MOST_ALTERNATIVES);
        job.rules = (extras == Extras::Grammar).then(|| Box::new(rules) as _);
    })
}

impl Client {
    pub fn listen(&mut self) {
        for event in self.events.try_iter() {
            match event {
                Event::Started { cached } => self.cached = Some(cached),
                Event::PromptLogits(logits) => self.prompt_logits.extend(logits),
                Event::Logprobs(logprobs) => self.logprobs.push(logprobs),
                Event::Failed(cause) | Event::Stuck(cause) => panic!("{cause}"),
                Event::Token(token) => self.tokens.push(token),
                Event::Finished(finish) => self.finish = Some(finish),
            }
        }
    }
}

pub fn run(scheduler: &mut Scheduler, clients: &mut [Client]) {
    while scheduler.step().unwrap() {}
    clients.iter_mut().for_each(Client::listen);
    assert!(clients.iter().all(|client| client.finish.is_some()));
    assert_eq!(scheduler.statistics().active_pages, 0);
}

pub fn ask(scheduler: &mut Scheduler, prompt: &[u32], limit: usize, extras: Extras) -> Client {
    let mut clients = [submit(scheduler, prompt, limit, extras)];
    run(scheduler, &mut clients);
    let [client] = clients;
    client
}

/// Eight prompts that share their first page, in five sequences whose pool they overfill.
fn assert_company_changes_nothing(open: impl Fn(Capacity) -> Engine, draft: Draft) {
    let capacity = Capacity {
        context: Some(3 * PAGE),
        sequences: 5,
        captures: 4,
        draft,
        ..Capacity::default()
    };
    let lengths = [1, 63, 64, 65, 100, 120, 70, 90];
    let own = |seed, length| tokens(5, seed).into_iter().cycle().take(length);
    let prompts = (1..).zip(lengths);
    let prompts: Vec<Vec<u32>> = prompts
        .map(|(seed, length)| {
            tokens(PAGE, 0)
                .into_iter()
                .chain(own(seed, length))
                .collect()
        })
        .collect();
    let extras = |index: usize| [Extras::Logprobs, Extras::Logprobs, Extras::Grammar][index % 3];
    let alone = |(index, prompt): (usize, &Vec<u32>)| {
        let mut scheduler = Scheduler::new(open(capacity), Vec::new());
        ask(&mut scheduler, prompt, 10, extras(index))
    };
    let alone: Vec<Client> = prompts.iter().enumerate().map(alone).collect();
    assert!(alone[2].tokens.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(alone[5].finish, Some(Finish::ContextFull));

    let mut scheduler = Scheduler::new(open(capacity), Vec::new());
    let mut cached = Vec::new();
    for _ in 0..2 {
        let each = prompts.iter().enumerate();
        let mut clients: Vec<_> = each
            .map(|(index, prompt)| submit(&mut scheduler, prompt, 10, extras(index)))
            .collect();
        run(&mut scheduler, &mut clients);
        for (client, alone) in clients.iter().zip(&alone) {
            assert_eq!(
                (&client.tokens, client.finish),
                (&alone.tokens, alone.finish)
            );
            assert!(
                client.logprobs.len() == client.tokens.len() && client.logprobs == alone.logprobs
            );
        }
        cached.push(clients.iter().flat_map(|it| it.cached).sum::<usize>());
    }
    let statistics = scheduler.statistics();
    assert!(cached[1] > cached[0], "{cached:?}");
    assert!(statistics.decode_steps < statistics.generated_tokens / 2);
    assert_eq!(statistics.drafts.verified > 0, draft != Draft::None);
}

/// Dense, recurrent and windowed.
fn models() -> [(Gguf, Draft); 3] {
    [
        (support::llama(), Draft::None),
        (support::repetitive(support::qwen35_moe()), Draft::Ngram),
        (support::step35(), Draft::None),
    ]
}

#[test]
fn requests_get_the_same_logits_alone_or_together_cold_or_warm() {
    for (model, draft) in models() {
        let open = |capacity| on_the_cpu(plan_of(&model).unwrap(), capacity);
        assert_company_changes_nothing(open, draft);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn requests_get_the_same_logits_on_the_gpu() {
    let rig = Rig::gpu();
    for (model, draft) in models() {
        let plan = plan_of(&model).unwrap();
        assert_company_changes_nothing(|capacity| on_the_device(&rig, &plan, capacity), draft);
    }
}

/// A job that wants logprobs keeps steps from being queued ahead, and so gives what is expected.
fn steps_that_run_ahead_draw_the_same(rig: &Rig) {
    let capacity = Capacity::of_a_server(Some(3), Some(2 * PAGE), true);
    let engine = on_the_device(rig, &plan_of(&support::qwen35()).unwrap(), capacity);
    // One answer crosses a page, one has penalties, and they end in turn, by a limit or a stop token.
    let mut scheduler = Scheduler::new(engine, Vec::new());
    let stop = ask(&mut scheduler, &[3], 3, Extras::Logprobs).tokens[2];
    let mut scheduler = Scheduler::new(scheduler.into_engine(), vec![stop]);
    let penalty = Adjustments {
        presence: 2.0,
        ..Adjustments::default()
    };
    let jobs = [
        (vec![3], 9),
        (tokens(PAGE - 3, 1), 8),
        (vec![4], 5),
        (vec![5], 3),
    ];
    let [expected, found] = [Some(1), None].map(|alternatives| {
        let mut clients = jobs.clone().map(|(prompt, limit)| {
            submit_with(&mut scheduler, &prompt, |job| {
                (job.limit, job.alternatives) = (Some(limit), alternatives);
                job.adjuster = Adjuster::new(&penalty, &prompt, &[]).filter(|_| limit == 5);
            })
        });
        run(&mut scheduler, &mut clients);
        clients.map(|client| (client.tokens, client.finish))
    });
    assert_eq!(expected[0].1, Some(Finish::StopToken));
    assert_eq!(found, expected);

    let dropped = submit(&mut scheduler, &[4], 9, Extras::None);
    assert!(scheduler.step().unwrap() && scheduler.is_ahead());
    scheduler.cancel(dropped.id);
    assert_eq!(
        ask(&mut scheduler, &[5], 3, Extras::None).tokens,
        expected[3].0
    );
}

#[test]
fn steps_that_run_ahead_draw_the_same_in_the_emulator() {
    steps_that_run_ahead_draw_the_same(&Rig::emulated());
}

#[test]
#[ignore = "needs a GPU"]
fn steps_that_run_ahead_draw_the_same_on_the_gpu() {
    steps_that_run_ahead_draw_the_same(&Rig::gpu());
}

#[test]
fn a_full_pool_gives_up_its_cache_and_cuts_no_answer() {
    let capacity = Capacity {
        context: Some(2 * PAGE),
        ..Capacity::default()
    };
    let engine = on_the_cpu(plan_of(&support::llama()).unwrap(), capacity);
    let mut scheduler = Scheduler::new(engine, Vec::new());
    let cached = [1, 1, 2, 1].map(|seed| {
        let client = ask(&mut scheduler, &tokens(PAGE + 1, seed), 3, Extras::None);
        assert_eq!(
            (client.tokens.len(), client.finish),
            (3, Some(Finish::Limit))
        );
        client.cached.unwrap()
    });
    assert_eq!(cached, [0, PAGE, 0, 0]);
}

fn with_parrot(sequences: usize) -> (Scheduler, Arc<Mutex<Script>>) {
    let script = Arc::new(Mutex::new(Script {
        reply: vec![1; 1000],
        ..Script::default()
    }));
    let engine = parrot::engine(&script, 1 << 15, sequences);
    (Scheduler::new(engine, vec![END_OF_TURN]), script)
}

/// A message of `length` tokens.
fn message(length: usize, seed: u64) -> Vec<u32> {
    let text = tokens(length - 1, seed).into_iter().map(|it| it % 256);
    text.chain([END_OF_TURN]).collect()
}

/// The tokens that ran. The prompt ends with the opening of a thought, which history then lacks.
fn chat(scheduler: &mut Scheduler, script: &Mutex<Script>, history: &[&[u32]]) -> usize {
    let prompt = [&history.concat()[..], &[7; 6]].concat();
    let cached = ask(scheduler, &prompt, 2, Extras::None).cached.unwrap();
    assert!(script.lock().unwrap().heard == prompt);
    prompt.len() - cached
}

#[test]
fn a_recurrent_model_rereads_little_of_a_long_chat() {
    let (mut scheduler, script) = with_parrot(1);
    let mut chat = |history: &[&[u32]]| chat(&mut scheduler, &script, history);
    // The first prompt passes the end of a page within its opening.
    let past: Vec<u32> = (0..47)
        .flat_map(|seed| message(256, seed))
        .skip(2)
        .collect();
    let (reply, question, edited) = (message(300, 50), message(200, 51), message(180, 52));
    assert_eq!(chat(&[&past]), 12_036);
    let slack = PAGE + 6;
    let cases: [(&[&[u32]], usize); 3] = [
        (&[&past, &reply, &question], 500 + slack),
        (&[&past, &reply, &question], slack),
        (&[&past, &reply, &edited], 180 + slack),
    ];
    for (side, (history, most)) in (100..).zip(cases) {
        chat(&[&message(150, side), &message(400, side + 10)]);
        let computed = chat(history);
        assert!(computed <= most, "{computed} tokens, not {most}");
    }
}

#[test]
fn a_long_chat_outlasts_small_requests_and_its_own_tool_loop() {
    let (mut scheduler, script) = with_parrot(1);
    let mut chat = |history: &[&[u32]]| chat(&mut scheduler, &script, history);
    let (past, mut steps) = (message(12_000, 0), Vec::new());
    chat(&[&past]);
    for seed in 1..20 {
        steps.extend(message(200, seed));
        assert!(chat(&[&past, &steps]) < 200 + 2 * PAGE);
        chat(&[&message(100, 100 + seed)]);
    }
    // At the user's next turn, templates drop the loop's reasoning.
    assert!(chat(&[&past, &message(100, 99)]) < 500);
}

#[test]
fn a_shared_start_is_captured_when_a_second_prompt_parts_from_it() {
    let (mut scheduler, script) = with_parrot(1);
    let start = &message(1000, 0)[..999];
    let computed =
        [1, 2, 3].map(|seed| chat(&mut scheduler, &script, &[start, &message(900, seed)]));
    assert_eq!(computed, [1905, 1905, 1905 - 15 * PAGE]);
}

#[test]
fn a_long_prompt_stalls_neither_an_answer_nor_a_short_prompt() {
    let (mut scheduler, script) = with_parrot(3);
    let mut talking = submit(&mut scheduler, &[1], 1000, Extras::None);
    let _long = submit(&mut scheduler, &message(20_000, 0), 1, Extras::None);
    let mut short = submit(&mut scheduler, &[1], 1, Extras::None);
    (0..10).for_each(|_| assert!(scheduler.step().unwrap()));
    talking.listen();
    short.listen();
    assert_eq!(
        (talking.tokens.len(), short.finish),
        (11, Some(Finish::Limit))
    );
    // The three prompts shared the first chunk.
    assert_eq!(
        script.lock().unwrap().runs[0],
        (Phase::Prefill, CHUNK - PAGE + 2)
    );
}

#[test]
fn room_for_a_page_costs_a_cached_prompt_only_its_last() {
    let capacity = Capacity::of_a_server(Some(1), Some(8 * PAGE), false);
    let engine = on_the_cpu(plan_of(&support::llama()).unwrap(), capacity);
    let mut scheduler = Scheduler::new(engine, Vec::new());
    let cached = [(1, 7 * PAGE + 1), (2, PAGE + 1), (1, 7 * PAGE + 1)]
        .map(|(seed, length)| ask(&mut scheduler, &tokens(length, seed), 1, Extras::None).cached);
    assert_eq!(cached, [0, 0, 6 * PAGE].map(Some));
}

#[test]
fn a_job_whose_mask_is_late_holds_up_no_other() {
    let (mut scheduler, _) = with_parrot(2);
    let (release, gate) = channel::<()>();
    let mut guided = submit_with(&mut scheduler, &[1], |job| {
        job.limit = Some(2);
        job.rules = Some(Box::new(move |_, _| {
            gate.recv().ok();
            Ok(vec![vec![1 << 9]])
        }));
    });
    let mut plain = submit(&mut scheduler, &[1], 5, Extras::None);
    (0..5).for_each(|_| assert!(scheduler.step().unwrap()));
    plain.listen();
    guided.listen();
    assert_eq!((plain.tokens.len(), guided.tokens.len()), (5, 0));
    drop(release);
    run(&mut scheduler, std::slice::from_mut(&mut guided));
    assert_eq!(guided.tokens, [9, 9]);
}

#[test]
fn the_next_request_starts_within_one_chunk_of_a_dropped_one() {
    let (mut scheduler, script) = with_parrot(1);
    let dropped = submit(&mut scheduler, &message(20_000, 0), 1, Extras::None);
    let next = submit(&mut scheduler, &[1, 2, 3], 1, Extras::None);
    scheduler.step().unwrap();
    scheduler.cancel(dropped.id);
    run(&mut scheduler, &mut [next]);
    let runs = &script.lock().unwrap().runs;
    assert_eq!(*runs, [(Phase::Prefill, CHUNK), (Phase::Prefill, 3)]);
}

#[test]
fn a_scored_prompt_gives_the_logits_of_each_of_its_starts_whatever_is_cached() {
    for (gguf, draft) in [
        (support::llama(), Draft::None),
        (support::qwen35(), Draft::Ngram),
    ] {
        let capacity = Capacity {
            context: Some(3 * PAGE),
            captures: 2,
            draft,
            ..Capacity::default()
        };
        let mut engine = on_the_cpu(plan_of(&gguf).unwrap(), capacity);
        let prompt = tokens(2 * PAGE + 1, 0);
        let expected = [1, PAGE, PAGE + 1, 2 * PAGE].map(|length| {
            prefilled(&mut engine, &prompt[..length]);
            (length, engine.logits().unwrap())
        });
        let mut scheduler = Scheduler::new(engine, Vec::new());
        let plain = ask(&mut scheduler, &prompt, 2, Extras::Logprobs);
        let mut scored = submit_with(&mut scheduler, &prompt, |job| {
            (job.limit, job.scores_prompt) = (Some(2), true);
            job.alternatives = Some(MOST_ALTERNATIVES);
        });
        for _ in 0..2 {
            assert!(scheduler.step().unwrap());
            assert!(!scheduler.step().unwrap(), "it must wait for its owner");
            scheduler.proceed(scored.id);
        }
        run(&mut scheduler, std::slice::from_mut(&mut scored));
        let rows = Vec::from_iter(scored.prompt_logits.chunks(VOCABULARY));
        assert_eq!(rows.len(), 2 * PAGE);
        for (length, logits) in expected {
            assert_eq!(rows[length - 1], logits, "{length}");
        }
        assert_eq!(
            (scored.tokens, scored.logprobs),
            (plain.tokens, plain.logprobs)
        );
    }
}
