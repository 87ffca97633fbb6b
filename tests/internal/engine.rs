//! The engine, on a back end that keeps tokens where a real one keeps keys and values.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::StateDigest;
use crate::backend::{Backend, Capacity, Output, PAGE, Phase, Row};
use crate::engine::{Conversation, Engine, Finish, Generation, Request};
use crate::error::Result;
use crate::ir::Room;
use crate::report::Silent;
use crate::sampling::{Draw, Sampling};

const VOCABULARY: usize = 1000;
const CHUNK: usize = 2 * PAGE;
/// A call's phase, first position, number of rows, and whether it had an output.
type Call = (Phase, usize, usize, bool);
type Calls = Rc<RefCell<Vec<Call>>>;

/// Draws a checksum of everything that a row sees through its pages.
struct Recorder {
    room: Room,
    cache: HashMap<(u32, usize), u32>,
    calls: Calls,
}

fn checksum(tokens: impl IntoIterator<Item = u32>) -> u32 {
    let step = |sum, token| (sum * 31 + token + 1) % 997;
    tokens.into_iter().fold(0, step)
}

impl Backend for Recorder {
    fn device_name(&self) -> &str {
        "recorder"
    }

    fn vocabulary(&self) -> usize {
        VOCABULARY
    }

    fn room(&self) -> Room {
        self.room
    }

    fn needs_slots(&self) -> bool {
        false
    }

    fn long_after(&self) -> usize {
        usize::MAX
    }

    fn max_rows(&self, phase: Phase) -> usize {
        match phase {
            Phase::Prefill => CHUNK,
            Phase::Decode => 4,
        }
    }

    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        assert!(rows.len() <= self.max_rows(phase));
        let wanted = !matches!(output, Output::Nothing);
        let call = (phase, rows[0].position, rows.len(), wanted);
        self.calls.borrow_mut().push(call);
        let slot = |row: &Row, position: usize| (row.pages[position / PAGE], position % PAGE);
        for row in rows {
            assert!(row.position < self.room.context);
            assert!(
                row.pages
                    .iter()
                    .all(|&page| (page as usize) < self.room.pages)
            );
            self.cache.insert(slot(row, row.position), row.token);
        }
        let drawing = match (output, phase) {
            (Output::Tokens(_), Phase::Prefill) => &rows[rows.len() - 1..],
            (Output::Tokens(_), Phase::Decode) => rows,
            _ => &[],
        };
        let draw = |row: &Row| checksum((0..=row.position).map(|at| self.cache[&slot(row, at)]));
        Ok(drawing.iter().map(draw).collect())
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(Vec::new())
    }

    fn logits_of(&mut self, _: usize) -> Result<Vec<f32>> {
        Ok(Vec::new())
    }

    fn draw_from(&mut self, _: &[f32], _: usize, _: Draw) -> Result<u32> {
        unreachable!("only a scheduler asks for it")
    }

    fn page_bytes(&self) -> usize {
        unreachable!("only a scheduler asks for it")
    }

    fn save_page(&mut self, _: u32) -> Result<Vec<u8>> {
        unreachable!("only a scheduler asks for it")
    }

    fn load_page(&mut self, _: u32, _: &[u8]) -> Result<()> {
        unreachable!("only a scheduler asks for it")
    }

    fn take_back(&mut self, _: u32, _: usize) -> Result<()> {
        unreachable!("it is given no drafts")
    }

    fn digest(&mut self, _: &Row, _: Option<usize>, _: &mut StateDigest) -> Result<()> {
        unreachable!("no test asks for it")
    }

    fn copy_slot(&mut self, _: u32, _: u32) -> Result<()> {
        unreachable!("it keeps nothing by slot")
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        for at in 0..PAGE {
            if let Some(&token) = self.cache.get(&(from, at)) {
                self.cache.insert((to, at), token);
            }
        }
        Ok(())
    }
}

fn engine(context: usize, sequences: usize) -> (Engine, Calls) {
    let calls = Calls::default();
    let capacity = Capacity {
        sequences,
        ..Capacity::default()
    };
    let recorder = Recorder {
        room: capacity.room(context, CHUNK),
        cache: HashMap::new(),
        calls: Rc::clone(&calls),
    };
    let engine = Engine::new(Box::new(recorder), capacity.draft);
    (engine, calls)
}

fn prompt(length: u32) -> Vec<u32> {
    (0..length).collect()
}

/// What a recorder must draw after `prompt`, however its cache was filled.
fn continuation(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        tokens.push(checksum(tokens.iter().copied()));
    }
    tokens.split_off(prompt.len())
}

fn generate(
    engine: &mut Engine,
    conversation: &mut Conversation,
    prompt: &[u32],
    limit: Option<usize>,
    stop_tokens: &[u32],
) -> Result<(Vec<u32>, Generation)> {
    let request = Request {
        repetition_penalty: None,
        prompt,
        sampling: Sampling::GREEDY,
        stop_tokens,
        limit,
    };
    let mut tokens = Vec::new();
    let generation = engine.generate(conversation, &request, &Silent, |token| {
        tokens.push(token);
        Ok(())
    })?;
    Ok((tokens, generation))
}

#[test]
fn prompts_prefill_in_chunks_and_answers_decode() {
    let (mut engine, calls) = engine(512, 1);
    let (mut chat, prompt) = (engine.conversation(), prompt(257));
    let (tokens, generation) = generate(&mut engine, &mut chat, &prompt, Some(3), &[]).unwrap();
    assert_eq!(tokens, continuation(&prompt, 3));
    assert_eq!(generation.finish, Finish::Limit);
    let expected = [
        (Phase::Prefill, 0, 128, false),
        (Phase::Prefill, 128, 128, false),
        (Phase::Prefill, 256, 1, true),
        (Phase::Decode, 257, 1, true),
        (Phase::Decode, 258, 1, true),
    ];
    assert_eq!(calls.take(), expected);
}

#[test]
fn a_stop_token_ends_the_answer_and_is_not_emitted() {
    let (mut engine, _) = engine(64, 1);
    let (mut chat, prompt) = (engine.conversation(), prompt(5));
    let expected = continuation(&prompt, 4);
    let (tokens, generation) =
        generate(&mut engine, &mut chat, &prompt, None, &expected[3..]).unwrap();
    assert_eq!(tokens, expected[..3]);
    assert_eq!(generation.finish, Finish::StopToken);
}

#[test]
fn generation_ends_when_the_context_is_full() {
    for (length, count) in [(60, 11), (70, 1)] {
        let (mut engine, _) = engine(70, 1);
        let (mut chat, prompt) = (engine.conversation(), prompt(length));
        let (tokens, generation) = generate(&mut engine, &mut chat, &prompt, None, &[]).unwrap();
        assert_eq!(tokens, continuation(&prompt, count));
        assert_eq!(generation.finish, Finish::ContextFull);
    }
}

#[test]
fn a_later_prompt_keeps_whole_prefilled_pages_of_the_common_prefix() {
    let first = prompt(200);
    let next_turn = [first.clone(), continuation(&first, 80), prompt(20)].concat();
    let mut edited = next_turn.clone();
    edited[70] = 999;
    let turns = [
        (&first[..], 0),
        // The page at 192 is full and equal, but holds decoded rows.
        (&next_turn, 192),
        (&next_turn, 256),
        (&edited, 64),
        // The last token must run again, for its logits.
        (&edited[..128], 64),
        (&[7, 7], 0),
    ];
    let (mut engine, calls) = engine(384, 1);
    let mut chat = engine.conversation();
    for (prompt, kept) in turns {
        let (tokens, generation) = generate(&mut engine, &mut chat, prompt, Some(80), &[]).unwrap();
        assert_eq!(tokens, continuation(prompt, 80));
        assert_eq!(generation.prefilled, prompt.len() - kept);
        let (_, start, rows, _) = calls.take()[0];
        assert_eq!(start, kept);
        assert!((start + rows) % CHUNK == 0 || start + rows == prompt.len());
    }
}

#[test]
fn sequences_decode_together_across_page_ends() {
    let (mut engine, _) = engine(128, 2);
    let (mut first, mut second) = (engine.sequence(), engine.sequence());
    let (mut first_tokens, mut second_tokens) = (vec![], vec![]);
    for step in 0..50 {
        first_tokens.extend([step, step + 1]);
        second_tokens.push(500 + step);
        let mut batch = [
            (&mut first, &[step, step + 1][..]),
            (&mut second, &[500 + step][..]),
        ];
        let drawn = engine.decode(&mut batch, Output::Tokens(&[Sampling::GREEDY.into(); 3]));
        let expected = [first_tokens.clone(), second_tokens.clone()].map(checksum);
        assert_eq!(drawn.unwrap()[1..], expected);
    }
}

#[test]
fn a_page_is_free_when_its_last_holder_is_dropped() {
    let (mut engine, _) = engine(128, 1);
    let (mut first, mut other, prompt) =
        (engine.conversation(), engine.conversation(), prompt(100));
    generate(&mut engine, &mut first, &prompt, Some(1), &[]).unwrap();
    let mut fork = engine.conversation();
    fork.sequence = first.sequence.prefix_for(&prompt);
    drop(first);

    let error = generate(&mut engine, &mut other, &[9; 65], Some(1), &[]).unwrap_err();
    assert!(error.to_string().contains("all 2 pages"), "{error}");
    generate(&mut engine, &mut other, &[9; 64], Some(1), &[]).unwrap();
    drop(other);

    let (tokens, generation) = generate(&mut engine, &mut fork, &prompt, Some(2), &[]).unwrap();
    assert_eq!(tokens, continuation(&prompt, 2));
    assert_eq!(generation.prefilled, 36);
}

#[test]
fn bad_prompts_never_reach_the_back_end() {
    let (mut engine, calls) = engine(70, 1);
    let mut chat = engine.conversation();
    for (prompt, expected) in [
        (prompt(71), "71 tokens, but the context holds 70"),
        (vec![1, 1000], "token 1000 is outside"),
        (vec![], "empty"),
    ] {
        let error = generate(&mut engine, &mut chat, &prompt, None, &[]).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let decoded = engine.decode(&mut [(&mut chat.sequence, &[1000])], Output::Logits);
    assert!(decoded.is_err());
    assert_eq!(calls.take(), []);
}
