//! Batching and the prefix cache: exact on real models, and counted on the parrot.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};

use super::parrot::{self, CHUNK, Script};
use super::plans::GREEDY;
use super::plans::plan_of;
use super::rig::Rig;
use super::state::{on_the_cpu, on_the_device, tokens};
use super::support::{self, END_OF_TURN, Gguf};
use crate::backend::{Capacity, Draft, PAGE, Phase};
use crate::engine::{Engine, Event, Finish, Job, JobId, Scheduler};
use crate::sampling::{Sampling, sample};

const SAMPLING: Sampling = Sampling {
    temperature: 0.8,
    seed: 5,
    ..GREEDY
};

/// A job, and what it has been told.
struct Client {
    id: JobId,
    events: Receiver<Event>,
    prompt_length: usize,
    cached: Option<usize>,
    tokens: Vec<u32>,
    logits: Vec<u32>,
    finish: Option<Finish>,
}

fn submit(scheduler: &mut Scheduler, prompt: &[u32], limit: usize, on_host: bool) -> Client {
    let ((sender, events), id) = (channel(), JobId::unique());
    scheduler.submit(Job {
        id,
        prompt: prompt.to_vec(),
        sampling: (!on_host).then_some(SAMPLING),
        limit: Some(limit),
        scores_prompt: false,
        ignores_stop_tokens: false,
        tell: Box::new(move |event| drop(sender.send(event))),
    });
    Client {
        id,
        events,
        prompt_length: prompt.len(),
        cached: None,
        tokens: Vec::new(),
        logits: Vec::new(),
        finish: None,
    }
}

impl Client {
    fn listen(&mut self, scheduler: &mut Scheduler) {
        for event in self.events.try_iter() {
            match event {
                Event::Started { cached } => self.cached = Some(cached),
                Event::Logits(logits) => {
                    let position = self.prompt_length + self.tokens.len() - 1;
                    self.logits.extend(logits.iter().map(|it| it.to_bits()));
                    scheduler.resume(self.id, sample(&logits, &SAMPLING, position));
                }
                Event::PromptLogits(_) => unreachable!("it asked for none"),
                Event::Failed(cause) => panic!("{cause}"),
                Event::Token(token) => self.tokens.push(token),
                Event::Finished(finish) => self.finish = Some(finish),
            }
        }
    }
}

fn run(scheduler: &mut Scheduler, clients: &mut [Client]) {
    while scheduler.step().unwrap() {
        clients.iter_mut().for_each(|it| it.listen(scheduler));
    }
    assert!(clients.iter().all(|client| client.finish.is_some()));
    assert_eq!(scheduler.statistics().active_pages, 0);
}

fn ask(scheduler: &mut Scheduler, prompt: &[u32], limit: usize, on_host: bool) -> Client {
    let mut clients = [submit(scheduler, prompt, limit, on_host)];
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
    let alone = |prompt: &Vec<u32>| {
        let mut scheduler = Scheduler::new(open(capacity), Vec::new());
        ask(&mut scheduler, prompt, 10, true)
    };
    let alone: Vec<Client> = prompts.iter().map(alone).collect();
    assert_eq!(alone[5].finish, Some(Finish::ContextFull));

    let mut scheduler = Scheduler::new(open(capacity), Vec::new());
    let mut cached = Vec::new();
    for round in 0..2 {
        let each = prompts.iter().enumerate();
        let mut clients: Vec<_> = each
            .map(|(index, prompt)| submit(&mut scheduler, prompt, 10, index % 2 == round))
            .collect();
        run(&mut scheduler, &mut clients);
        for (client, alone) in clients.iter().zip(&alone) {
            assert_eq!(
                (&client.tokens, client.finish),
                (&alone.tokens, alone.finish)
            );
            assert!(client.logits.is_empty() || client.logits == alone.logits);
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

#[test]
fn a_full_pool_gives_up_its_cache_and_cuts_no_answer() {
    let capacity = Capacity {
        context: Some(2 * PAGE),
        ..Capacity::default()
    };
    let engine = on_the_cpu(plan_of(&support::llama()).unwrap(), capacity);
    let mut scheduler = Scheduler::new(engine, Vec::new());
    let cached = [1, 1, 2, 1].map(|seed| {
        let client = ask(&mut scheduler, &tokens(PAGE + 1, seed), 3, false);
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
    let cached = ask(scheduler, &prompt, 2, false).cached.unwrap();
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
    let mut talking = submit(&mut scheduler, &[1], 1000, false);
    let _long = submit(&mut scheduler, &message(20_000, 0), 1, false);
    let mut short = submit(&mut scheduler, &[1], 1, false);
    (0..10).for_each(|_| assert!(scheduler.step().unwrap()));
    talking.listen(&mut scheduler);
    short.listen(&mut scheduler);
    assert_eq!(
        (talking.tokens.len(), short.finish),
        (11, Some(Finish::Limit))
    );
    assert!((script.lock().unwrap().runs.iter()).all(|&(_, rows)| rows < CHUNK));
}

#[test]
fn a_job_that_waits_for_its_owner_holds_up_no_other() {
    let (mut scheduler, _) = with_parrot(2);
    let _silent = submit(&mut scheduler, &[1], 5, true);
    let mut plain = submit(&mut scheduler, &[1], 5, false);
    while scheduler.step().unwrap() {}
    plain.listen(&mut scheduler);
    assert_eq!((plain.tokens.len(), scheduler.statistics().running), (5, 1));
}

#[test]
fn the_next_request_starts_within_one_chunk_of_a_dropped_one() {
    let (mut scheduler, script) = with_parrot(1);
    let dropped = submit(&mut scheduler, &message(20_000, 0), 1, false);
    let next = submit(&mut scheduler, &[1, 2, 3], 1, false);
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
        let mut scheduler =
            Scheduler::new(on_the_cpu(plan_of(&gguf).unwrap(), capacity), Vec::new());
        let prompt = tokens(2 * PAGE + 1, 0);
        let lengths = [1, PAGE, PAGE + 1, 2 * PAGE, prompt.len()];
        let expected = lengths.map(|length| ask(&mut scheduler, &prompt[..length], 2, true));

        let ((sender, events), id) = (channel(), JobId::unique());
        scheduler.submit(Job {
            id,
            prompt,
            sampling: None,
            limit: Some(2),
            scores_prompt: true,
            ignores_stop_tokens: false,
            tell: Box::new(move |event| drop(sender.send(event))),
        });
        let mut bits = Vec::new();
        while scheduler.step().unwrap() {
            assert!(!scheduler.step().unwrap(), "it must wait for its owner");
            for event in events.try_iter() {
                match &event {
                    Event::PromptLogits(_) => scheduler.proceed(id),
                    Event::Logits(_) => scheduler.resume(id, expected[4].tokens[0]),
                    _ => {}
                }
                if let Event::PromptLogits(logits) | Event::Logits(logits) = event {
                    bits.extend(logits.iter().map(|it| it.to_bits()));
                }
            }
        }
        let rows: Vec<_> = bits.chunks(support::VOCABULARY).collect();
        for (length, client) in lengths.into_iter().zip(&expected) {
            assert_eq!(
                rows[length - 1],
                &client.logits[..support::VOCABULARY],
                "{length}"
            );
        }
        assert_eq!(rows[2 * PAGE..].concat(), expected[4].logits);
        assert_eq!(scheduler.statistics().active_pages, 0);
    }
}
