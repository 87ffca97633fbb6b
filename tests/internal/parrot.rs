//! A back end that answers every prompt with one script, and the server's side of a tiny model.

use std::sync::{Arc, Mutex};

use super::support::{self, END_OF_TURN, VOCABULARY};
use super::text::load;
use crate::StateDigest;
use crate::backend::{Backend, Capacity, Output, PAGE, Phase, Row};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::ir::{Room, segments};
use crate::sampling::{Draw, NO_TOKEN};
use crate::text::{ChatFormat, TextSettings};

pub const CHUNK: usize = 16 * PAGE;

/// Reasons, teaches calls as JSON in tags, and throws at a late system message.
pub const TEMPLATE: &str = "\
{%- for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}{% if enable_thinking %}<think>{% endif %}";

pub fn chat_model(template: &str) -> (TextSettings, ChatFormat) {
    let mut text = load(&support::llama()).unwrap();
    let format = ChatFormat::new(template, &mut text).unwrap();
    (text, format)
}

/// Holding its lock stalls the back end.
#[derive(Default)]
pub struct Script {
    /// Said token by token, and then the turn ends.
    pub reply: Vec<u32>,
    /// All that the state had seen when the last prompt ended.
    pub heard: Vec<u32>,
    /// Each run's phase and number of rows.
    pub runs: Vec<(Phase, usize)>,
    pub broken: bool,
    /// The logits of a sequence that has this token are not finite.
    pub poison: Option<u32>,
}

/// Like a recurrent model it keeps everything by slot: the tokens seen, and how many were decoded.
struct Parrot {
    script: Arc<Mutex<Script>>,
    capacity: Capacity,
    slots: Vec<(Vec<u32>, usize)>,
    said: Vec<u32>,
}

pub fn engine(script: &Arc<Mutex<Script>>, context: usize, sequences: usize) -> Engine {
    let capacity = Capacity {
        context: Some(context),
        sequences,
        captures: 8,
        ..Capacity::default()
    };
    let parrot = Parrot {
        script: Arc::clone(script),
        capacity,
        slots: vec![Default::default(); capacity.slots()],
        said: Vec::new(),
    };
    Engine::new(Box::new(parrot), capacity.draft)
}

impl Backend for Parrot {
    fn device_name(&self) -> &str {
        "parrot"
    }

    fn vocabulary(&self) -> usize {
        VOCABULARY
    }

    fn room(&self) -> Room {
        self.capacity.room(self.capacity.context.unwrap(), CHUNK)
    }

    fn needs_slots(&self) -> bool {
        true
    }

    fn long_after(&self) -> usize {
        usize::MAX
    }

    fn max_rows(&self, _: Phase) -> usize {
        CHUNK
    }

    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        let mut script = self.script.lock().unwrap();
        if script.broken {
            return Err(Error::Device("the parrot is dead".into()));
        }
        script.runs.push((phase, rows.len()));
        self.said.clear();
        for row in rows {
            let (seen, decoded) = &mut self.slots[row.slot as usize];
            if row.position == 0 {
                (*seen, *decoded) = Default::default();
            }
            assert_eq!(seen.len(), row.position);
            seen.push(row.token);
            *decoded += usize::from(phase == Phase::Decode);
            (self.said).push(script.reply.get(*decoded).copied().unwrap_or(END_OF_TURN));
        }
        for (said, row) in self.said.iter_mut().zip(rows) {
            let seen = &self.slots[row.slot as usize].0;
            if script.poison.is_some_and(|it| seen.contains(&it)) {
                *said = NO_TOKEN;
            }
        }
        let mut outputs = Vec::from_iter(0..rows.len());
        if phase == Phase::Prefill {
            assert!(segments(rows).all(|it| rows[it.start].position.is_multiple_of(PAGE)));
            outputs = segments(rows).map(|it| it.end - 1).collect();
            outputs.drain(..outputs.len() - output.of_a_chunk());
            self.said = outputs.iter().map(|&it| self.said[it]).collect();
            script.heard = self.slots[rows[rows.len() - 1].slot as usize].0.clone();
        }
        drop(script);
        let Output::Tokens(draws) = output else {
            return Ok(Vec::new());
        };
        let mut drawn = self.said.clone();
        for (at, (draw, row)) in draws.iter().zip(outputs).enumerate() {
            if draw.changes_logits() {
                drawn[at] = draw.token(&self.logits_of(at)?, rows[row].position);
            }
        }
        Ok(drawn)
    }

    /// 20 for the token that is due, and 0 for the others.
    fn logits(&mut self) -> Result<Vec<f32>> {
        let row = |&due| {
            (0..VOCABULARY as u32).map(move |it| match due {
                NO_TOKEN => f32::NAN,
                _ if it == due => 20.0,
                _ => 0.0,
            })
        };
        Ok(self.said.iter().flat_map(row).collect())
    }

    fn logits_of(&mut self, row: usize) -> Result<Vec<f32>> {
        Ok(self.logits()?[row * VOCABULARY..][..VOCABULARY].to_vec())
    }

    fn draw_from(&mut self, logits: &[f32], position: usize, draw: Draw) -> Result<u32> {
        let due = logits.iter().position(|&it| it > 0.0);
        self.said = vec![due.map_or(NO_TOKEN, |it| it as u32)];
        Ok(draw.token(logits, position))
    }

    fn page_bytes(&self) -> usize {
        unreachable!("each sequence has room for a whole context")
    }

    fn save_page(&mut self, _: u32) -> Result<Vec<u8>> {
        unreachable!("each sequence has room for a whole context")
    }

    fn load_page(&mut self, _: u32, _: &[u8]) -> Result<()> {
        unreachable!("each sequence has room for a whole context")
    }

    /// Each row foresees the reply's start.
    fn prompt_logits(&mut self, rows: &[Row]) -> Result<Vec<f32>> {
        self.run(Phase::Prefill, rows, Output::Logits)?;
        Ok(self.logits()?.repeat(rows.len()))
    }

    fn take_back(&mut self, _: u32, _: usize) -> Result<()> {
        unreachable!("it is given no drafts")
    }

    fn digest(&mut self, _: &Row, _: Option<usize>, _: &mut StateDigest) -> Result<()> {
        unreachable!("no test asks for it")
    }

    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()> {
        self.slots[to as usize] = self.slots[from as usize].clone();
        Ok(())
    }

    fn copy_page(&mut self, _: u32, _: u32) -> Result<()> {
        unreachable!("the prefix cache captures whole pages")
    }
}
