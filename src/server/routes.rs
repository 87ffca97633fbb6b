//! The routes, and the way from a request's body to its response.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::answer::{self, Updates};
use super::field::Field;
use super::metrics;
use super::protocols::{Chat, Completions, Events, Messages, Protocol, Responses};
use super::refusal::{Refusal, Result};
use super::service::Service;

const BODY_LIMIT: usize = 8 << 20;
/// A value of two bytes takes hundreds on its way through a chat template.
const MOST_VALUES: usize = 500_000;
const BODY_TIME: Duration = Duration::from_secs(60);
/// A stream that has been silent this long gets a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub struct Shared {
    /// Set once the model is loaded.
    pub service: OnceLock<Arc<Service>>,
    pub draining: AtomicBool,
    /// One for each request that may be running or waiting.
    pub places: Arc<Semaphore>,
    /// A body may take many times its size while it is parsed and rendered, so few are at once.
    preparations: Arc<Semaphore>,
    responses: Mutex<BTreeMap<u16, u64>>,
}

impl Shared {
    pub fn new() -> Self {
        Self {
            service: OnceLock::new(),
            draining: AtomicBool::new(false),
            places: Arc::new(Semaphore::new(0)),
            preparations: Arc::new(Semaphore::new(2)),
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
}

pub fn router(shared: Arc<Shared>) -> Router {
    let refuse = |status| {
        move |method: Method, uri: Uri| async move {
            Refusal::new(status, format!("there is no {method} {}", uri.path()))
        }
    };
    Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/chat/completions", post(respond::<Chat>))
        .route("/v1/completions", post(respond::<Completions>))
        .route("/v1/responses", post(respond::<Responses>))
        .route("/v1/messages", post(respond::<Messages>))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .with_state(shared)
}

async fn health(State(shared): State<Arc<Shared>>) -> Result<Json<Value>> {
    shared.ready().map(|_| Json(json!({"status": "ok"})))
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Result<Response> {
    let statistics = shared.loaded()?.statistics.lock();
    let statistics = *statistics.unwrap_or_else(PoisonError::into_inner);
    let responses = shared.responses.lock();
    let text = metrics::render(
        &statistics,
        &responses.unwrap_or_else(PoisonError::into_inner),
    );
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response())
}

async fn models(State(shared): State<Arc<Shared>>) -> Result<Json<Value>> {
    let service = shared.loaded()?;
    Ok(Json(json!({"object": "list", "data": [{
        "id": service.model.name, "object": "model", "created": 0, "owned_by": "kgen",
        "max_model_len": service.context,
    }]})))
}

async fn respond<P: Protocol>(State(shared): State<Arc<Shared>>, body: Body) -> Response {
    let response = answer::<P>(&shared, body).await.into_response();
    let mut responses = (shared.responses.lock()).unwrap_or_else(PoisonError::into_inner);
    *responses.entry(response.status().as_u16()).or_default() += 1;
    response
}

async fn answer<P: Protocol>(shared: &Shared, body: Body) -> Result<Response> {
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took over a minute");
    let bytes = timeout(BODY_TIME, read(body)).await.map_err(late)??;
    let service = Arc::clone(shared.ready()?);
    let place = Arc::clone(&shared.places)
        .try_acquire_owned()
        .map_err(|_| {
            Refusal::unavailable("the queue is full; try again, or raise the server's --parallel")
        })?;
    let turn = Arc::clone(&shared.preparations).acquire_owned().await;
    let preparation = tokio::task::spawn_blocking(move || -> Result<_> {
        let _turn = turn;
        let body = parse(&bytes)?;
        let body = Field::root(&body);
        let streams = body.at("stream").flag()? == Some(true);
        let (request, protocol) = P::read(&body, &service.model.name)?;
        // The place stays taken while this runs, even if the client has left.
        Ok((service.prepare(request)?, service, place, protocol, streams))
    });
    let (request, service, place, protocol, streams) =
        preparation.await.map_err(Refusal::internal)??;
    let updates = answer::start(service, request, place);
    match streams {
        true => Ok(streamed(protocol, updates)),
        false => whole(protocol, updates).await,
    }
}

async fn read(body: Body) -> Result<Vec<u8>> {
    let mut too_long = body.size_hint().lower() > BODY_LIMIT as u64;
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while !too_long {
        let Some(chunk) = chunks.next().await else {
            return Ok(bytes);
        };
        let broken = |error| Refusal::invalid(format!("the body broke off: {error}"));
        bytes.extend_from_slice(&chunk.map_err(broken)?);
        too_long = bytes.len() > BODY_LIMIT;
    }
    // Most clients read nothing until they have sent all, and would see only a reset connection.
    let discard = async move { while let Some(Ok(_)) = chunks.next().await {} };
    tokio::spawn(timeout(BODY_TIME, discard));
    let message = format!("the body is over the limit of {} MiB", BODY_LIMIT >> 20);
    Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message))
}

fn parse(bytes: &[u8]) -> Result<Value> {
    // Outside strings, each key and value follows one of a few marks.
    let (mut quoted, mut escaped, mut values) = (false, false, 0);
    for &byte in bytes {
        quoted ^= byte == b'"' && !escaped;
        escaped = quoted && byte == b'\\' && !escaped;
        values += usize::from(!quoted && b"[{:,".contains(&byte));
    }
    if values > MOST_VALUES {
        let message = format!("the body is over the limit of {MOST_VALUES} keys and values");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)) {
        Ok(body @ Value::Object(_)) => Ok(body),
        Ok(_) => Err(Refusal::invalid("the body must be a JSON object")),
        Err(error) => Err(Refusal::invalid(format!("the body is not JSON: {error}"))),
    }
}

async fn whole(mut protocol: impl Protocol, mut updates: Updates) -> Result<Response> {
    while let Some(update) = updates.recv().await {
        protocol.write(update?, &mut Events::unwanted());
    }
    Ok(Json(protocol.body()).into_response())
}

fn streamed(protocol: impl Protocol, updates: Updates) -> Response {
    let chunks = stream::unfold((protocol, updates), |(mut protocol, mut updates)| async {
        let mut events = Events::new();
        // A client that has fallen behind gets all that is due in one write.
        let mut due = Vec::new();
        match timeout(KEEP_ALIVE, updates.recv_many(&mut due, 256)).await {
            Ok(0) => return None,
            Ok(_) => {}
            Err(_) => events.keep_alive(),
        }
        for update in due {
            match update {
                Ok(update) => protocol.write(update, &mut events),
                Err(refusal) => protocol.fail(&refusal, &mut events),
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
