//! Who may use the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};

use super::refusal::{Refusal, Result};

#[derive(Default)]
pub struct Access {
    pub api_key: Option<String>,
    /// The origins of the web pages that are let in; `*` is any.
    pub origins: Vec<String>,
}

pub struct Gate {
    pub access: Access,
    pub on_loopback: bool,
}

pub async fn guard(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    // A browser names the page's origin on all but the simplest reads. kgen serves no pages, so
    // every origin is a foreign one.
    let origin = request.headers().get(header::ORIGIN).cloned();
    if let Some(Err(refusal)) = origin.as_ref().map(|origin| gate.check_origin(origin)) {
        return refusal.into_response();
    }
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else {
        match gate.check(&request) {
            Ok(()) => next.run(request).await,
            Err(refusal) => refusal.into_response(),
        }
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, header::ORIGIN.into());
    }
    response
}

fn preflight(asked: &HeaderMap) -> Response {
    let mut response = StatusCode::NO_CONTENT.into_response();
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        (response.headers_mut()).insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

impl Gate {
    fn check_origin(&self, origin: &HeaderValue) -> Result<()> {
        if (self.access.origins.iter()).any(|allowed| allowed == "*" || origin == allowed) {
            return Ok(());
        }
        let origin = String::from_utf8_lossy(origin.as_bytes());
        let message = format!(
            "pages from {origin} may not use this server; start it with --allow-origin {origin}"
        );
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    fn check(&self, request: &Request) -> Result<()> {
        let text = |name: &str| request.headers().get(name).and_then(|it| it.to_str().ok());
        if request.uri().path() == "/health" {
            return Ok(());
        }
        let Some(key) = &self.access.api_key else {
            // A page whose own name has been pointed at this machine reads with no origin.
            return match text("host").filter(|host| self.on_loopback && !is_local(host)) {
                None => Ok(()),
                Some(host) => Err(Refusal::new(
                    StatusCode::FORBIDDEN,
                    format!("{host} is not a local name; use 127.0.0.1, or set --api-key"),
                )),
            };
        };
        let bearer = (text("authorization").and_then(|value| value.split_once(' ')))
            .and_then(|(scheme, key)| scheme.eq_ignore_ascii_case("bearer").then_some(key));
        // The time that comparing digests takes says nothing about the key.
        let mut offered = bearer.into_iter().chain(text("x-api-key"));
        if offered.any(|offer| Sha256::digest(offer) == Sha256::digest(key)) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(Refusal::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
    }
}

/// An address, or a name that no public DNS server can answer for.
fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().to_ascii_lowercase();
        let last_label = name.rsplit('.').next();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || matches!(last_label, Some("localhost" | "internal"))
    })
}
