//! The routes, and the way from a request's body to its response.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Extension, Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::stream;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::answer::{Answer, Updates};
use super::intake::{Client, Intake, Received};
use super::log::Entry;
use super::parameter::{Document, Parameter};
use super::protocols::{Chat, Completions, Events, Infill, Messages, Protocol, Responses};
use super::refusal::{Refusal, Result};
use super::request::Usage;
use super::run;
use super::service::Service;
use super::{embeddings, metrics, tokens};

/// A stream that has been silent this long, as while a call is written, gets an event that says nothing.
const KEEP_ALIVE: Duration = Duration::from_secs(3);

pub struct Shared {
    /// Set once the model is loaded.
    pub service: OnceLock<Arc<Service>>,
    pub draining: AtomicBool,
    /// One for each request that may be running or waiting.
    pub places: Arc<Semaphore>,
    intake: Intake,
    responses: Mutex<BTreeMap<u16, u64>>,
}

impl Shared {
    pub fn new() -> Self {
        Self {
            service: OnceLock::new(),
            draining: AtomicBool::new(false),
            places: Arc::new(Semaphore::new(0)),
            intake: Intake::new(),
            responses: Mutex::default(),
        }
    }

    fn loaded(&self) -> Result<&Arc<Service>> {
        (self.service.get()).ok_or_else(|| Refusal::unavailable("the model is still loading"))
    }

    fn ready(&self) -> Result<&Arc<Service>> {
        match self.draining.load(Ordering::Relaxed) {
            true => Err(Refusal::unavailable("the server is shutting down")),
            false => self.loaded(),
        }
    }

    fn counted(&self, response: Result<Response>) -> Response {
        let response = response.into_response();
        let mut responses = (self.responses.lock()).unwrap_or_else(PoisonError::into_inner);
        *responses.entry(response.status().as_u16()).or_default() += 1;
        response
    }

    /// Takes a request in, and does `work` with its body on a thread that may block.
    async fn admit<T: Send + 'static>(
        &self,
        body: Body,
        work: impl FnOnce(&Service, &Parameter, &Client) -> Result<T> + Send + 'static,
    ) -> Result<(T, Admission)> {
        let Received {
            bytes,
            room,
            workers,
        } = self.intake.receive(body).await?;
        let service = Arc::clone(self.ready()?);
        let place = (Arc::clone(&self.places).try_acquire_owned()).map_err(|_| {
            Refusal::unavailable("the queue is full; try again, or raise the server's --parallel")
        })?;
        let task = move |client: &Client| {
            let document = Document::parse(&bytes)?;
            drop(bytes);
            client.still_waits()?;
            let body = document.root();
            // Any name will do.
            body.at("model");
            let done = work(&service, &body, client)?;
            (document.ignored().iter()).for_each(|name| service.log.ignored(name));
            // The permits stay taken while this runs, even if the client has left.
            Ok((done, [room, place]))
        };
        workers.run(task).await
    }
}

type Admission = [OwnedSemaphorePermit; 2];

pub fn router(shared: Arc<Shared>) -> Router {
    let refuse = |status| {
        move |method: Method, uri: Uri| async move {
            Refusal::new(status, format!("there is no {method} {}", uri.path()))
        }
    };
    let convert = |work: fn(&Service, &Parameter, &Client) -> Result<String>| {
        post(move |State(shared): State<Arc<Shared>>, body| async move {
            (shared.admit(body, work).await).map(|(json, _)| json_response(json))
        })
    };
    let pooling = |read: embeddings::Reader| {
        post(
            move |State(shared): State<Arc<Shared>>,
                  Extension(entry): Extension<Arc<Entry>>,
                  body| async move {
                shared.counted(pool(&shared, &entry, body, read).await)
            },
        )
    };
    Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        .route("/v1/chat/completions", post(respond::<Chat>))
        .route("/v1/completions", post(respond::<Completions>))
        .route("/v1/responses", post(respond::<Responses>))
        .route("/v1/messages", post(respond::<Messages>))
        .route("/v1/messages/count_tokens", convert(tokens::count))
        .route("/v1/embeddings", pooling(embeddings::embeddings))
        .route("/v1/rerank", pooling(embeddings::ranking))
        .route("/infill", post(respond::<Infill>))
        .route("/tokenize", convert(tokens::tokenize))
        .route("/detokenize", convert(tokens::detokenize))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .with_state(shared)
}

async fn health(State(shared): State<Arc<Shared>>) -> Result<Json<Value>> {
    shared.ready().map(|_| Json(json!({"status": "ok"})))
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Result<Response> {
    let service = shared.loaded()?;
    let statistics = service.statistics.lock();
    let statistics = *statistics.unwrap_or_else(PoisonError::into_inner);
    let responses = shared.responses.lock();
    let text = metrics::render(
        &statistics,
        &responses.unwrap_or_else(PoisonError::into_inner),
        &service.log.latencies,
    );
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response())
}

/// With the fields of OpenAI's clients, and then those of Anthropic's.
fn describe(service: &Service) -> Value {
    let name = &service.model.name;
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "kgen", "max_model_len": service.context,
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
    })
}

async fn models(State(shared): State<Arc<Shared>>) -> Result<Json<Value>> {
    let service = shared.loaded()?;
    let name = &service.model.name;
    Ok(Json(json!({
        "object": "list", "data": [describe(service)], "has_more": false, "first_id": name, "last_id": name,
    })))
}

async fn model(State(shared): State<Arc<Shared>>, Path(id): Path<String>) -> Result<Json<Value>> {
    let service = shared.loaded()?;
    let name = &service.model.name;
    if id != *name {
        let message =
            format!("the only model is `{name}`; the server's --alias gives it another name");
        return Err(Refusal::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"));
    }
    Ok(Json(describe(service)))
}

async fn respond<P: Protocol>(
    State(shared): State<Arc<Shared>>,
    Extension(entry): Extension<Arc<Entry>>,
    body: Body,
) -> Response {
    shared.counted(answer::<P>(&shared, entry, body).await)
}

async fn pool(
    shared: &Shared,
    entry: &Entry,
    body: Body,
    read: embeddings::Reader,
) -> Result<Response> {
    let ((inputs, answer), _permits) = shared.admit(body, read).await?;
    let (service, prompt) = (Arc::clone(shared.loaded()?), inputs.tokens);
    entry.start(Usage {
        prompt,
        ..Usage::default()
    });
    let pooled = inputs.pool(&service).await?;
    let write = move |_: &Client| answer.body(&service, pooled, prompt);
    shared.intake.writers.run(write).await.map(json_response)
}

async fn answer<P: Protocol>(shared: &Shared, entry: Arc<Entry>, body: Body) -> Result<Response> {
    let prepare = |service: &Service, body: &Parameter, client: &Client| {
        let streams = body.at("stream").flag()? == Some(true);
        let (request, protocol) = P::read(body, &service.model.name)?;
        let mut request = service.prepare(request, client)?;
        let grammar = (request.grammar.take()).map(|it| it.size().map(|size| (it, size)));
        Ok((request, grammar.transpose()?, protocol, streams))
    };
    let ((mut request, grammar, protocol, streams), permits) = shared.admit(body, prepare).await?;
    let service = Arc::clone(shared.loaded()?);
    if let Some((grammar, size)) = grammar {
        let service = Arc::clone(&service);
        let compile = move |client: &Client| service.compile(grammar, client);
        request.matcher = Some(shared.intake.compilers(size).run(compile).await?);
    }
    let (answer, updates) = Answer::new(service, request, entry);
    run::start(answer, permits);
    match streams {
        true => Ok(streamed(protocol, updates)),
        false => whole(protocol, updates).await,
    }
}

fn json_response(json: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

async fn whole(mut protocol: impl Protocol, mut updates: Updates) -> Result<Response> {
    while let Some(update) = updates.receiver.recv().await {
        let (choice, update) = update?;
        protocol.write(choice, update, &mut Events::unwanted());
    }
    Ok(json_response(protocol.body()))
}

fn streamed(protocol: impl Protocol, updates: Updates) -> Response {
    let chunks = stream::unfold((protocol, updates), |(mut protocol, mut updates)| async {
        let (mut events, deadline) = (Events::new(), Instant::now() + KEEP_ALIVE);
        while events.is_empty() {
            // A client that has fallen behind gets all that is due in one write.
            let mut due = Vec::new();
            match timeout_at(deadline, updates.receiver.recv_many(&mut due, 256)).await {
                Ok(0) => return None,
                Ok(_) => {}
                Err(_) => protocol.keep_alive(&mut events),
            }
            for update in due {
                match update {
                    Ok((choice, update)) => {
                        updates.release(&update);
                        protocol.write(choice, update, &mut events);
                    }
                    Err(refusal) => protocol.fail(&refusal, &mut events),
                }
            }
        }
        Some((Ok::<_, Infallible>(events.into_text()), (protocol, updates)))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, Body::from_stream(chunks)).into_response()
}
