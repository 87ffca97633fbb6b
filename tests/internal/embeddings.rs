//! Embeddings and scores: against transformers, in batches, and through the server.

use std::fs;
use std::sync::{Arc, mpsc};
use std::thread;

use serde_json::{Value, json};
use tokio::sync::mpsc::unbounded_channel;

use super::checkpoint::{SPECS, assert_error, open};
use super::classic::{recorded, tiny};
use super::models::{self, on_both};
use super::plans::{GREEDY, largest_gap, plan_of, plan_of_folder, tokens};
use super::rig::Rig;
use super::served::{CHAT, Served, eventually, hello, listen};
use super::support;
use super::text::load;
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::{Backend, Capacity, Draft, Row};
use crate::checkpoint::Pooling;
use crate::engine::{Engine, Event, Job, JobId, PoolingJob, Readout, Scheduler};
use crate::model;
use crate::ops::Graph;
use crate::server::{Access, Defaults, Model};
use crate::text::TextSettings;

const BERT: usize = 1;
const RERANKER: usize = 2;
const WORDS: [&str; 9] = [
    "[UNK]", "[CLS]", "[SEP]", "the", "cafe", "##s", "open", "!", "un",
];

fn engine_on(backend: impl Backend + 'static, graph: &Graph, pooling: Option<Pooling>) -> Engine {
    let mut engine = Engine::new(Box::new(backend), Draft::None);
    engine.readout = Readout::of(graph, pooling).map(Arc::new);
    engine
}

fn on_the_cpu(graph: &Graph, capacity: Capacity, pooling: Option<Pooling>) -> Engine {
    let backend = CpuBackend::new(graph.clone(), capacity, Activations::F32).unwrap();
    engine_on(backend, graph, pooling)
}

fn presented(engine: &mut Engine, input: &[u32]) -> Vec<f32> {
    let pooled = engine.pool(&[input]).unwrap().remove(0);
    engine.readout().unwrap().present(pooled, None).unwrap()
}

#[test]
fn each_gives_what_transformers_gives() {
    for (index, tolerance) in [(BERT, 2e-6), (RERANKER, 2e-6), (3, 2e-6), (4, 3e-4)] {
        let (folder, expected) = recorded(index);
        let mut input = tokens(16);
        if index == RERANKER {
            input[6..].iter_mut().for_each(|it| *it |= Row::SECOND_TEXT);
        }
        let engine = &mut on_the_cpu(&plan_of_folder(&folder).unwrap(), Capacity::default(), None);
        let found = &presented(engine, &input);
        assert!(
            largest_gap(found, &expected) < tolerance,
            "{index}: {found:?}"
        );
    }
}

fn a_batch_changes_no_bit(rig: &Rig) {
    let mut graph = tiny("bert");
    graph.context = 128;
    let mut inputs =
        [1, 37, 16, 70, 3].map(|count| Vec::from_iter((0..count).map(|it| (it * 7 + count) % 256)));
    inputs[1][20..]
        .iter_mut()
        .for_each(|it| *it |= Row::SECOND_TEXT);
    let inputs = inputs.each_ref().map(Vec::as_slice);
    let backend = models::open(rig, &graph, Capacity::default()).unwrap();
    let mut engines = [
        engine_on(backend, &graph, None),
        on_the_cpu(&graph, Capacity::default(), None),
    ];
    let [found, exact] = engines.each_mut().map(|engine| {
        assert_eq!(
            engine.batch_of(inputs.iter().map(|it| it.len())),
            inputs.len()
        );
        let together = engine.pool(&inputs).unwrap();
        assert!(together == inputs.map(|it| engine.pool(&[it]).unwrap().remove(0)));
        together.concat()
    });
    assert!(largest_gap(&found, &exact) < 0.02);
}

on_both! {
    batches: a_batch_changes_no_bit();
}

#[test]
fn a_decoder_pools_beside_its_answers_in_a_pool_that_cannot_hold_both() {
    for gguf in [support::llama(), support::qwen35()] {
        let graph = plan_of(&gguf).unwrap();
        let capacity = Capacity {
            pool: Some(3),
            ..Capacity::of_a_server(Some(2), Some(192), graph.needs_slots())
        };
        let mut engine = on_the_cpu(&graph, capacity, Some(Pooling::Mean));
        // The longest takes two chunks, and all of the pool.
        let inputs = vec![tokens(5), tokens(150), tokens(9), tokens(64)];
        let alone = Vec::from_iter(
            inputs
                .iter()
                .map(|it| engine.pool(&[it]).unwrap().remove(0)),
        );
        let mut last = on_the_cpu(&graph, capacity, None);
        let rows = [150, 149].map(|count| last.pool(&[&tokens(count)]).unwrap().remove(0));
        let shorter = engine.pool(&[&tokens(149)]).unwrap().remove(0);
        let step = (alone[1].iter().zip(&shorter)).map(|(all, most)| 150.0 * all - 149.0 * most);
        assert!(largest_gap(&Vec::from_iter(step), &rows[0]) < 0.01 && rows[0] != rows[1]);

        let mut scheduler = Scheduler::new(engine, Vec::new());
        let ((tell, events), (done, pooled)) = (mpsc::channel(), mpsc::channel());
        scheduler.submit(Job {
            id: JobId::unique(),
            prompt: tokens(70),
            sampling: GREEDY,
            adjuster: None,
            rules: None,
            alternatives: None,
            limit: Some(6),
            scores_prompt: false,
            ignores_stop_tokens: true,
            tell: Box::new(move |event| tell.send(event).unwrap()),
        });
        scheduler.step().unwrap();
        scheduler.submit_pooling(PoolingJob::new(JobId::unique(), inputs, move |it| {
            done.send(it).unwrap()
        }));
        while scheduler.step().unwrap() {}
        assert!(pooled.try_recv().unwrap() == alone);
        assert_eq!(
            events
                .try_iter()
                .filter(|it| matches!(it, Event::Token(_)))
                .count(),
            6
        );
        assert_eq!(scheduler.statistics().active_pages, 0);
    }
}

/// With a `vocab.txt` as its only tokenizer.
fn folder_of(index: usize) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    recorded(index).0.write(&folder);
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("vocab.txt"), WORDS.join("\n")).unwrap();
    folder
}

#[test]
fn word_piece_is_the_same_from_both_kinds_of_file() {
    let mut gguf = support::llama();
    gguf.metadata
        .retain(|key, _| !key.starts_with("tokenizer."));
    let marked = WORDS.map(|word| match word.strip_prefix("##") {
        _ if word.starts_with('[') => word.to_owned(),
        Some(rest) => rest.to_owned(),
        None => format!("\u{2581}{word}"),
    });
    gguf.set("tokenizer.ggml.model", "bert");
    gguf.set("tokenizer.ggml.tokens", marked.to_vec());
    let folder = folder_of(BERT);
    let from_folder = TextSettings::load(open(folder.path()).unwrap().metadata());
    for text in [load(&gguf).unwrap(), from_folder.unwrap()] {
        let tokens = text
            .tokenizer
            .encode_at_once("The CAFÉs\nunopen open!")
            .unwrap();
        assert_eq!(tokens, [3, 4, 5, 0, 6, 7]);
        assert_eq!(text.tokenizer.decode(&tokens[..3]), "the cafes");
        let second = Row::SECOND_TEXT;
        assert_eq!(
            text.frame.pair(&[3], &[4]),
            [1, 3, 2, 4 | second, 2 | second]
        );
    }
}

#[test]
fn the_files_pooling_is_used_or_refused() {
    let folder = folder_of(BERT);
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    let pooling = |module: &str, config: Value| {
        let modules = json!([{"type": format!("sentence_transformers.models.{module}")}]);
        fs::write(folder.path().join("modules.json"), modules.to_string()).unwrap();
        fs::write(
            folder.path().join("1_Pooling/config.json"),
            config.to_string(),
        )
        .unwrap();
        open(&folder).unwrap().metadata().pooling()
    };
    let flags = json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false});
    assert_eq!(
        pooling("Pooling", flags.clone()).unwrap(),
        Some(Pooling::Cls)
    );
    assert_error(
        pooling("Pooling", json!({"pooling_mode": "max"})),
        "\"max\"",
    );
    assert_error(pooling("Dense", flags), "models.Dense");
    let text = load(support::llama().set("llama.pooling_type", 1_u32));
    assert_eq!(text.unwrap().pooling, Some(Pooling::Mean));
}

fn serve(index: usize) -> Served {
    let ((server, log), (stop, stops)) = (listen(Access::default()), unbounded_channel());
    let address = server.address();
    let thread = thread::spawn(move || {
        let folder = folder_of(index);
        let checkpoint = open(&folder).unwrap();
        let graph = model::graph(&checkpoint, &SPECS).unwrap();
        let model = Model {
            name: "tiny".into(),
            text: TextSettings::load(checkpoint.metadata()).unwrap(),
            format: None,
            tool_format: None,
            defaults: Defaults::default(),
        };
        let engine = on_the_cpu(&graph, Capacity::default(), None);
        server.run(model, Scheduler::new(engine, Vec::new()), stops)
    });
    let script = Arc::default();
    let served = Served {
        address,
        log,
        script,
        stop,
        thread,
    };
    eventually(|| served.get("/health", "").status == 200);
    served
}

#[test]
fn the_server_embeds_each_form_of_input() {
    const ROUTE: &str = "/v1/embeddings";
    let served = serve(BERT);
    let embeddings = |body: Value| {
        let answer = served.answer(ROUTE, body);
        let entries = answer["data"].as_array().unwrap().iter();
        Vec::from_iter(
            entries.map(|it| serde_json::from_value::<Vec<f32>>(it["embedding"].clone()).unwrap()),
        )
    };
    let both = embeddings(json!({"input": ["the cafes", "open"]}));
    assert!(both[0] != both[1]);
    assert_eq!(embeddings(json!({"input": "open"})), both[1..]);
    assert_eq!(embeddings(json!({"input": [1, 6, 2]})), both[1..]);
    assert_eq!(
        embeddings(json!({"input": [[1, 3, 4, 5, 2], [1, 6, 2]]})),
        both
    );
    let short = embeddings(json!({"input": "open", "dimensions": 2})).remove(0);
    let length = both[1][0].hypot(both[1][1]);
    assert!(largest_gap(&short, &[both[1][0] / length, both[1][1] / length]) < 1e-6);
    let packed = served.answer(
        ROUTE,
        json!({"input": "open", "dimensions": 1, "encoding_format": "base64"}),
    );
    assert_eq!(
        packed["data"][0]["embedding"],
        if short[0] > 0.0 {
            "AACAPw=="
        } else {
            "AACAvw=="
        }
    );
    assert_eq!(packed["usage"]["prompt_tokens"], 3);

    for (route, body, cause) in [
        (
            ROUTE,
            json!({"input": ["the", "the ".repeat(600)]}),
            "`input[1]` has 602 tokens, but the model takes at most 512",
        ),
        (ROUTE, json!({"input": []}), "from 1 to 2048"),
        (ROUTE, json!({"input": [[]]}), "`input[0]` is empty"),
        (ROUTE, json!({"input": [267]}), "vocabulary of 267"),
        (
            ROUTE,
            json!({"input": "the", "dimensions": 65}),
            "from 1 to 64",
        ),
        (
            ROUTE,
            json!({"input": "the", "encoding_format": "hex"}),
            "base64",
        ),
        (
            "/v1/rerank",
            json!({"query": "the", "documents": ["the"]}),
            "no reranker",
        ),
        (CHAT, hello(json!({})), "an encoder"),
    ] {
        served.post(route, body).assert_refused(400, cause);
    }
}

#[test]
fn the_server_ranks_documents_by_their_scores() {
    let served = serve(RERANKER);
    let documents = json!(["cafes", {"text": "open !"}, "the"]);
    let answer = served.answer(
        "/v1/rerank",
        json!({"query": "un", "documents": documents, "top_n": 2}),
    );
    let engine = &mut on_the_cpu(
        &plan_of_folder(&recorded(RERANKER).0).unwrap(),
        Capacity::default(),
        None,
    );
    let mut expected = [
        (0, &[4, 5][..], "cafes"),
        (1, &[6, 7], "open !"),
        (2, &[3], "the"),
    ]
    .map(|(index, own, text)| {
        let second = own.iter().chain(&[2]).map(|it| it | Row::SECOND_TEXT);
        (
            index,
            presented(engine, &Vec::from_iter([1, 8, 2].into_iter().chain(second)))[0],
            text,
        )
    });
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    let results = answer["results"].as_array().unwrap();
    assert_eq!(results.len(), 2);
    for (result, (index, score, text)) in results.iter().zip(expected) {
        assert_eq!(
            (&result["index"], &result["document"]["text"]),
            (&json!(index), &json!(text))
        );
        assert_eq!(result["relevance_score"].as_f64().unwrap() as f32, score);
    }
    (served.post("/v1/embeddings", json!({"input": "the"}))).assert_refused(400, "a reranker");
}
