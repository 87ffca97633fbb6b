//! Models that are cut into stages, on several devices.

use std::rc::Rc;

use cudarc::driver::CudaContext;
use serde_json::json;

use super::checkpoint::{Notes, SPECS};
use super::drafts::{HOT, plan_of};
use super::models::{capacity_for, logits_of, median_divergence};
use super::rig::{Rig, options};
use super::scheduler::{run, submit_with};
use super::state::{CAPACITY, other_recurrences, prefilled, rolls_back_and_restores, tokens};
use super::support;
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::{
    Budget, GpuBackend, Partition, RESERVED_BYTES, Site, compare_opened, fewest_cards,
};
use crate::backend::{Backend, Capacity, Draft, KvType, PAGE};
use crate::codegen::Source;
use crate::compile::{Schedule, fuse};
use crate::device::{Card, Device, Emulator, Launch, Link, Machine, PeerCopies, Transfer};
use crate::engine::{Engine, Scheduler};
use crate::jit::cache_folder;
use crate::kernels::{from_device, to_device};
use crate::model;
use crate::ops::Graph;
use crate::report::Silent;
use crate::sampling::{Adjuster, Adjustments, MOST_ALTERNATIVES, RowLogprobs};
use crate::spec::Specs;
use crate::spec::model::FileKind;
use crate::tune::Effort;

const ROOMY: usize = 8 << 30;

/// Devices of these architectures in one machine, each with so many free bytes.
fn emulated(archs: &[&str], peer_copies: PeerCopies, free: usize) -> Vec<Rig> {
    let machine = Machine::new(peer_copies);
    let rig = |arch: &&str| {
        let emulator = Emulator::new(SPECS.arch(arch).unwrap(), 4).with_free_bytes(free);
        Rig::new(
            Specs::load(None).unwrap(),
            Rc::new(emulator.inside(&machine)),
        )
    };
    archs.iter().map(rig).collect()
}

/// With a stage on each. Also gives all that was said.
fn open(rigs: &[Rig], graph: &Graph, capacity: Capacity) -> (GpuBackend, String) {
    let (cache, options) = (tempfile::tempdir().unwrap(), options(Effort::Off));
    let notes = Notes::default();
    let mut tuners = Vec::from_iter(rigs.iter().map(|it| it.tuner(&options, cache.path())));
    tuners[0].report = &notes;
    let sites = (rigs.iter().zip(&mut tuners).enumerate()).map(|(card, (rig, tuner))| Site {
        card,
        device: rig.device.clone(),
        tuner,
    });
    let backend = GpuBackend::across(&mut Vec::from_iter(sites), fuse(graph), capacity).unwrap();
    match rigs {
        [_] => (backend, notes.text()),
        _ => (backend.overlapping_all(), notes.text()),
    }
}

fn engine(rigs: &[Rig], graph: &Graph, capacity: Capacity) -> Engine {
    Engine::new(Box::new(open(rigs, graph, capacity).0), capacity.draft)
}

type Answer = (Vec<u32>, Vec<RowLogprobs>);

/// The digest after a prompt, and then the answers to three requests at once: first with their logprobs,
/// and then from the prefix cache without, so that steps run ahead unless they have drafts.
fn served(rigs: &[Rig], graph: &Graph, draft: Draft) -> (String, Vec<Answer>) {
    let capacity = Capacity {
        draft,
        ..Capacity::of_a_server(Some(3), Some(2 * PAGE), graph.needs_slots())
    };
    let mut engine = engine(rigs, graph, capacity);
    let sequence = prefilled(&mut engine, &tokens(PAGE + 2, 7));
    let digest = engine.digest(&sequence).unwrap();
    drop(sequence);
    let penalty = Adjustments {
        presence: 2.0,
        ..Adjustments::default()
    };
    let (mut scheduler, mut answers) = (Scheduler::new(engine, Vec::new()), Vec::new());
    for alternatives in [Some(MOST_ALTERNATIVES), None] {
        // They end in turn, and the one with penalties is in a step's second half.
        let mut clients = [(PAGE - 3, 8), (PAGE + 5, 6), (3, 7)].map(|(length, limit)| {
            let prompt = tokens(length, length as u64);
            submit_with(&mut scheduler, &prompt, |job| {
                (job.limit, job.alternatives, job.sampling) = (Some(limit), alternatives, HOT);
                // Only drafts need the heat, under which a draw tells little of the logits.
                if draft == Draft::None {
                    job.sampling.temperature = 0.5;
                }
                job.adjuster = Adjuster::new(&penalty, &prompt, &[]).filter(|_| length == 3);
            })
        });
        assert!(scheduler.step().unwrap());
        assert_eq!(
            scheduler.is_ahead(),
            alternatives.is_none() && draft == Draft::None
        );
        run(&mut scheduler, &mut clients);
        answers.extend(clients.map(|it| (it.tokens, it.logprobs)));
    }
    let statistics = scheduler.statistics();
    assert_eq!(statistics.cached_tokens, PAGE);
    assert_eq!(statistics.drafts.accepted > 0, draft != Draft::None);
    (digest, answers)
}

/// For a dense, a recurrent and a windowed model.
fn stages_change_no_bit(splits: &[&[Rig]]) {
    for (gguf, draft) in [
        (support::llama(), Draft::None),
        (support::qwen35_moe_mtp(), Draft::Mtp),
        (support::step35(), Draft::None),
    ] {
        let graph = plan_of(&gguf, draft).unwrap();
        let expected = served(&splits[0][..1], &graph, draft);
        for (index, rigs) in splits.iter().enumerate() {
            assert_eq!(served(rigs, &graph, draft), expected, "split {index}");
        }
    }
}

#[test]
fn stages_change_no_bit_in_the_emulator() {
    stages_change_no_bit(&[
        &emulated(&["sm_90a"; 2], PeerCopies::Work, ROOMY),
        &emulated(&["sm_90a"; 3], PeerCopies::Refused, ROOMY),
    ]);
}

/// Contexts of their own cannot read each other's memory, and so stand for cards without peer copies.
#[test]
#[ignore = "needs a GPU"]
fn stages_change_no_bit_on_the_gpu() {
    let streams = [(); 3].map(|()| Rig::gpu());
    let contexts = [(); 2].map(|()| {
        let stream = CudaContext::new_non_primary(0, 0).unwrap().default_stream();
        let card = Card::beside(&stream, &SPECS, &cache_folder().unwrap()).unwrap();
        Rig::new(Specs::load(None).unwrap(), Rc::new(card))
    });
    for rigs in [&streams[..], &contexts] {
        let link = Link::new(rigs[0].device.clone(), rigs[1].device.clone(), 0);
        println!("copies go {}", link.unwrap());
    }
    stages_change_no_bit(&[&streams[..2], &streams, &contexts]);
}

#[test]
fn stages_roll_back_capture_and_swap_also_with_operations_on_the_host() {
    let rigs = emulated(&["sm_90a"; 3], PeerCopies::Work, ROOMY);
    let [_, _, with_ngrams] = other_recurrences();
    for graph in [
        plan_of(&support::qwen35_moe(), Draft::None).unwrap(),
        with_ngrams,
    ] {
        let [whole, cut] = [&rigs[..1], &rigs].map(|rigs| {
            let mut engine = engine(rigs, &graph, CAPACITY);
            let sequence = prefilled(&mut engine, &tokens(PAGE + 2, 7));
            engine.digest(&sequence).unwrap()
        });
        assert_eq!(whole, cut);
        rolls_back_and_restores(engine(&rigs, &graph, CAPACITY));
    }
}

#[test]
fn cards_of_different_architectures_agree_with_the_cpu() {
    let rigs = emulated(&["sm_90a", "sm_75"], PeerCopies::Refused, ROOMY);
    let (graph, prompts) = (plan_of(&support::llama(), Draft::None).unwrap(), [67]);
    let capacity = capacity_for(&prompts, 6);
    let logits = |backend: &mut dyn Backend| logits_of(backend, graph.vocabulary(), &prompts, 6);
    let [exact, rounded] = [Activations::F32, Activations::Int8]
        .map(|it| logits(&mut CpuBackend::new(graph.clone(), capacity, it).unwrap()));
    let got = logits(&mut open(&rigs, &graph, capacity).0);
    let worst = |other: &[Vec<f32>]| {
        let rows = exact.chunks(1).zip(other.chunks(1));
        rows.map(|(a, b)| median_divergence(a, b))
            .fold(0.0, f64::max)
    };
    assert!(median_divergence(&exact, &got) <= 2.0 * median_divergence(&exact, &rounded) + 1e-4);
    assert!(worst(&got) <= 2.0 * worst(&rounded) + 1e-4);

    let open = |capacity| Ok(open(&rigs, &graph, capacity).0);
    let comparisons = compare_opened(open, graph.clone(), KvType::F16, None).unwrap();
    assert!(comparisons.iter().all(|it| it.error < 0.03));
    assert!(comparisons.iter().any(|it| it.step.ends_with("(card 1)")));
}

#[test]
fn a_stage_keeps_in_host_memory_the_experts_that_its_card_cannot_hold() {
    let (graph, prompts) = (plan_of(&support::qwen3_moe(), Draft::None).unwrap(), [9, 2]);
    let capacity = capacity_for(&prompts, 6);
    let roomy = Partition::new(&fuse(&graph), capacity, &cards(&[80.0; 2])).unwrap();
    let largest = roomy.parts.iter().map(|it| it.plan.footprint.total()).max();
    let rigs = emulated(
        &["sm_90a"; 2],
        PeerCopies::Work,
        RESERVED_BYTES + largest.unwrap() - 1,
    );
    let (mut cut, notes) = open(&rigs, &graph, capacity);
    let (mut whole, _) = open(&[Rig::emulated()], &graph, capacity);
    let [found, expected] =
        [&mut cut, &mut whole].map(|it| logits_of(it, graph.vocabulary(), &prompts, 6));
    assert!(found == expected && cut.take_expert_reads().unwrap().from_host > 0);
    for line in [
        "memory plan for card 1 (emulator), layers 1 to 1: ",
        "card 0 hands card 1 0.3 kB a token, by peer copy",
        "experts: 5 of 6 on the card",
    ] {
        assert!(notes.contains(line), "{notes}");
    }
}

#[test]
fn a_kernel_that_touches_another_devices_memory_fails() {
    let rigs = emulated(&["sm_90a"; 2], PeerCopies::Work, ROOMY);
    let (own, other) = (&*rigs[0].device, &*rigs[1].device);
    let body = "KERNEL(1, 1) probe(u32** table) { ++**table; }";
    let source = Source::handwritten("probe", String::new(), body.into(), [1, 0]);
    let function = own.compile(&[&source], &Silent).remove(0).unwrap();
    let touch = |device: &dyn Device| {
        let word = to_device(device, &[7u32]).unwrap();
        let table = to_device(own, &[word.address]).unwrap();
        let outcome = own.launch(&[Launch {
            function: function.clone(),
            blocks: 1,
            arguments: vec![table.address],
        }]);
        let after = from_device::<u32>(device, word.address, 1).unwrap()[0];
        (outcome.map_err(|it| it.to_string()), after)
    };
    assert_eq!(touch(own), (Ok(()), 8));
    let (outcome, after) = touch(other);
    assert!(outcome.unwrap_err().contains("out of bounds") && after == 7);
}

#[test]
fn a_link_goes_through_the_host_unless_peer_copies_arrive() {
    for (peer_copies, route) in [
        (PeerCopies::Work, "by peer copy"),
        (PeerCopies::Refused, "through pinned host memory"),
        (PeerCopies::Vanish, "through pinned host memory"),
    ] {
        let rigs = emulated(&["sm_90a"; 2], peer_copies, ROOMY);
        let (sender, receiver) = (&rigs[0].device, &rigs[1].device);
        let link = Link::new(sender.clone(), receiver.clone(), 12).unwrap();
        assert_eq!(link.to_string(), route);
        let from = to_device(&**sender, &[1u32, 2, 3]).unwrap();
        let to = receiver.allocate(12).unwrap();
        let transfers = [(4, 0, 8), (0, 8, 4)].map(|(into, out_of, bytes)| Transfer {
            to: to.address + into,
            from: from.address + out_of,
            bytes,
        });
        link.carry(&transfers).unwrap();
        assert_eq!(
            from_device::<u32>(&**receiver, to.address, 3).unwrap(),
            [3, 1, 2]
        );
    }
}

#[test]
fn every_family_can_be_cut_and_no_stage_lacks_a_value_or_shares_a_state() {
    for file in SPECS.models() {
        let Some(kind) = file.kinds().next() else {
            continue;
        };
        let whole = Schedule::new(fuse(&model::tiny(file, kind, true, &SPECS, 0).unwrap()));
        let stages = whole.cut(&whole.seams());
        let sum = |of: fn(&Schedule) -> usize| stages.iter().map(of).sum::<usize>();
        assert!(stages.len() >= 2, "{}", file.name);
        assert_eq!(sum(|it| it.nodes.len()), whole.nodes.len());
        assert_eq!(
            sum(|it| it.graph.states.len()),
            whole.graph.states.len(),
            "{}",
            file.name
        );
        for stage in &stages {
            let mut known = Vec::from_iter(stage.given());
            for node in &stage.nodes {
                assert!(
                    node.inputs.iter().all(|it| known.contains(it)),
                    "{}",
                    file.name
                );
                assert_eq!(
                    node.state.map(|it| stage.graph.states[it].clone()),
                    node.op.state()
                );
                known.extend(&node.outputs);
            }
            assert!(stage.handed_on.iter().all(|it| known.contains(it)));
        }
    }
}

/// Of so many GB.
fn cards(sizes: &[f64]) -> Vec<(usize, Budget)> {
    let budgets = sizes.iter().map(|it| Budget::of_size((it * 1e9) as usize));
    budgets.enumerate().collect()
}

/// About 23 GB of `f32`, or with eight experts 83 GB.
fn large(family: &str) -> Graph {
    let file = SPECS.models().iter().find(|it| it.name == family).unwrap();
    let mut settings = json!({
        "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    });
    if family == "mixtral" {
        (
            settings["num_local_experts"],
            settings["num_experts_per_tok"],
        ) = (8.into(), 2.into());
        settings["intermediate_size"] = 6144.into();
    }
    fuse(&model::shapes_only(file, FileKind::Safetensors, &settings, &SPECS).unwrap())
}

#[test]
fn layers_follow_free_memory_and_all_stages_have_one_pool() {
    let (graph, sizes) = (large("llama"), [24.0, 8.0, 16.0]);
    let capacity = Capacity::of_a_server(None, None, false);
    let Partition { parts } = Partition::new(&graph, capacity, &cards(&sizes)).unwrap();
    let all: usize = parts.iter().map(|it| it.plan.footprint.weights).sum();
    let pool = |room: crate::ir::Room| (room.context, room.pages, room.sequences);
    for (part, size) in parts.iter().zip(sizes) {
        let (footprint, first) = (part.plan.footprint, &parts[0].plan);
        assert!(
            (footprint.weights as f64 / all as f64 - size / 48.0).abs() < 0.03,
            "{part}"
        );
        assert!(
            ((footprint.total() + RESERVED_BYTES) as f64) < size * 1e9,
            "{part}"
        );
        assert_eq!(
            (pool(part.plan.room), part.plan.chunk),
            (pool(first.room), first.chunk)
        );
    }
    assert!(parts[0].plan.room.context > 32768);

    let refusal = |sizes: &[f64]| {
        Partition::new(&graph, capacity, &cards(sizes))
            .err()
            .unwrap()
    };
    assert!(
        refusal(&[8.0; 2])
            .to_string()
            .contains("does not fit on card 0")
    );
    assert!(refusal(&[8.0; 99]).to_string().contains("name fewer cards"));
}

#[test]
fn the_fewest_cards_are_taken_and_host_memory_last() {
    let fewest =
        |graph: &Graph, sizes: &[f64]| fewest_cards(graph, Capacity::default(), &cards(sizes));
    let (dense, sparse) = (large("llama"), large("mixtral"));
    assert_eq!(fewest(&dense, &[16.0, 48.0, 24.0]), [1]);
    // The last card alone would run it, but with a short context.
    let alone = Partition::new(&dense, Capacity::default(), &cards(&[24.0])).unwrap();
    assert!(alone.parts[0].plan.room.context < 4096);
    assert_eq!(fewest(&dense, &[16.0, 8.0, 24.0]), [0, 2]);
    assert_eq!(fewest(&dense, &[12.0; 4]), [0, 1, 2]);
    assert_eq!(fewest(&sparse, &[48.0; 3]), [0, 1]);
    // No choice holds all the experts, and the second card has no room for any layer.
    assert_eq!(fewest(&sparse, &[24.0, 0.7, 24.0]), [0, 2]);
}
