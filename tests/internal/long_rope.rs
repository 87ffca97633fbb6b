//! LongRoPE follows the length of each text, whatever the context and the cache hold.

use serde_json::json;

use super::plans::{GREEDY, backend, largest_gap, plan_of, plan_of_folder};
use super::rig::Rig;
use super::scheduler::{Extras, ask};
use super::state::{on_the_cpu, on_the_device, prefilled, tokens};
use super::support::{self, Folder, Gguf, Kind};
use crate::backend::cpu::Activations;
use crate::backend::{Capacity, Draft, PAGE};
use crate::engine::{Engine, Request, Scheduler};
use crate::error::Result;
use crate::ops::Graph;
use crate::report::Silent;

const ORIGINAL: usize = PAGE + 6;
const FACTORS: [f32; 2] = [2.0, 8.0];

fn with_long_rope(mut gguf: Gguf) -> Gguf {
    gguf.set("llama.rope.scaling.type", "longrope")
        .set(
            "llama.rope.scaling.original_context_length",
            ORIGINAL as u32,
        )
        .add(
            "rope_factors_short.weight",
            Kind::F32,
            &[32],
            vec![FACTORS[0]; 32],
        )
        .add(
            "rope_factors_long.weight",
            Kind::F32,
            &[32],
            vec![FACTORS[1]; 32],
        );
    gguf
}

fn capacity(draft: Draft) -> Capacity {
    Capacity {
        context: Some(2 * PAGE),
        sequences: 2,
        draft,
        ..Capacity::default()
    }
}

fn logits_after(engine: &mut Engine, prompt: &[u32]) -> Vec<f32> {
    let _sequence = prefilled(engine, prompt);
    engine.logits().unwrap()
}

#[test]
fn a_prompt_takes_the_factors_of_its_whole_length() {
    let mut folder = Folder::of(&support::llama());
    folder.config["rope_scaling"] = json!({
        "rope_type": "longrope",
        "original_max_position_embeddings": ORIGINAL,
        "attention_factor": 1.0,
        "short_factor": vec![FACTORS[0]; 32],
        "long_factor": vec![FACTORS[1]; 32],
    });
    let open = |plan: Result<Graph>| {
        Engine::new(
            Box::new(backend(plan.unwrap(), Activations::F32)),
            Draft::None,
        )
    };
    for plan in [
        plan_of(&with_long_rope(support::llama())),
        plan_of_folder(&folder),
    ] {
        let mut engine = open(plan);
        for (length, factor) in (ORIGINAL..).zip(FACTORS) {
            let prompt = tokens(length, 1);
            let mut linear = open(plan_of(
                support::llama().set("llama.rope.scaling.factor", factor),
            ));
            let gap = largest_gap(
                &logits_after(&mut engine, &prompt),
                &logits_after(&mut linear, &prompt),
            );
            assert!(gap < 3e-3, "{length} tokens differ by {gap}");
        }
    }
}

fn generated(engine: &mut Engine, prompt: &[u32], limit: usize) -> Vec<u32> {
    let request = Request {
        prompt,
        sampling: GREEDY,
        repetition_penalty: None,
        stop_tokens: &[],
        limit: Some(limit),
    };
    let (mut conversation, mut answer) = (engine.conversation(), Vec::new());
    let keep = |token| {
        answer.push(token);
        Ok(())
    };
    engine
        .generate(&mut conversation, &request, &Silent, keep)
        .unwrap();
    answer
}

#[test]
fn a_lone_answer_that_crosses_the_original_context_goes_on_as_a_long_prompt_would() {
    let prompt = tokens(ORIGINAL - 2, 2);
    let mut engine = on_the_cpu(
        plan_of(&with_long_rope(support::llama())).unwrap(),
        capacity(Draft::None),
    );
    let answer = generated(&mut engine, &prompt, 12);
    let long_prompt = [&prompt[..], &answer[..3]].concat();
    assert_eq!(generated(&mut engine, &long_prompt, 9), answer[3..]);
    let short = plan_of(support::llama().set("llama.rope.scaling.factor", FACTORS[0])).unwrap();
    let unchanged = generated(&mut on_the_cpu(short, capacity(Draft::None)), &prompt, 12);
    assert!(unchanged[..3] == answer[..3] && unchanged != answer);
}

fn a_served_answer_crosses(open: impl Fn(&Graph, Capacity) -> Engine, draft: Draft) {
    let plan = plan_of(&support::repetitive(with_long_rope(support::llama()))).unwrap();
    let fresh = |draft| Scheduler::new(open(&plan, capacity(draft)), Vec::new());
    let (prompt, mut scheduler) = (tokens(ORIGINAL - 5, 2), fresh(draft));
    let answer = ask(&mut scheduler, &prompt, 10, Extras::Logprobs);
    let long_prompt = [&prompt[..], &answer.tokens[..6]].concat();
    assert_eq!(
        ask(&mut fresh(Draft::None), &long_prompt, 4, Extras::Logprobs).logprobs,
        answer.logprobs[6..]
    );
    // The first page is now cached twice, and each length finds its own.
    assert_eq!(scheduler.statistics().cached_pages, 2);
    assert_eq!(
        ask(&mut scheduler, &long_prompt, 4, Extras::Logprobs).logprobs,
        answer.logprobs[6..]
    );
    assert_eq!(
        ask(&mut scheduler, &prompt, 10, Extras::Logprobs).logprobs,
        answer.logprobs
    );
    assert_eq!(
        ask(&mut scheduler, &prompt, 10, Extras::None).tokens,
        answer.tokens
    );
    assert_eq!(scheduler.statistics().cached_tokens, 3 * PAGE);
}

#[test]
fn a_served_answer_that_crosses_is_read_again_with_or_without_drafts() {
    for draft in [Draft::None, Draft::Ngram] {
        a_served_answer_crosses(|plan, capacity| on_the_cpu(plan.clone(), capacity), draft);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_served_answer_that_crosses_is_read_again_on_the_gpu() {
    let rig = Rig::gpu();
    for draft in [Draft::None, Draft::Ngram] {
        a_served_answer_crosses(|plan, capacity| on_the_device(&rig, plan, capacity), draft);
    }
}
