//! The hub's routes. `resolve` tells what a file is and gives its bytes. Mirrors often serve
//! nothing else, so a repository is listed only to find a GGUF.

use std::cell::Cell;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Hub;
use super::name::is_plain_name;
use super::retry::{Fault, Retries, parse_retry_after};
use crate::error::{Error, Result};
use crate::report::Report;

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A mirror may fetch a large file itself before it answers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// A file on the hub.
pub(super) struct Remote {
    pub file: String,
    pub commit: String,
    pub etag: String,
    /// Whether the hub keeps the contents elsewhere, and `etag` is what it knows them by.
    pub is_linked: bool,
    pub size: u64,
}

pub(super) enum Lookup {
    Found(Remote),
    /// The hub says that the commit has no such file, which will always hold.
    Absent,
    /// Any other 404. It may come from a mirror that lacks the file, or from a proxy's bad moment.
    NotServed,
}

pub(super) struct Client<'a> {
    hub: &'a Hub,
    repository: &'a str,
    pub report: &'a dyn Report,
    agent: Agent,
    /// Until then, a host that cannot be reached is taken to mean that there is no network.
    has_answered: Cell<bool>,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, repository: &'a str, report: &'a dyn Report) -> Self {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is far lighter to build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .build();
        // Redirects are followed by hand: their headers describe the file, and the token must
        // follow those that stay on the hub, and no others.
        let agent = Agent::config_builder()
            .tls_config(tls)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .user_agent(concat!("kgen/", env!("CARGO_PKG_VERSION")))
            .build()
            .new_agent();
        Self {
            hub,
            repository,
            report,
            agent,
            has_answered: Cell::new(false),
        }
    }

    pub fn retries(&self) -> Retries<'a> {
        Retries::new(self.hub.first_pause, self.report)
    }

    pub fn describe(&self, revision: &str, file: &str) -> Result<Lookup> {
        let route = self.resolve(revision, file);
        let response = (self.retries()).run(|| self.request(Method::HEAD, &route, file, None))?;
        let status = response.status();
        if status == StatusCode::NOT_FOUND {
            return Ok(match header(&response, "x-error-code") {
                Some("EntryNotFound") => Lookup::Absent,
                _ => Lookup::NotServed,
            });
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(self.refused(file, status));
        }
        let lacks = |name| self.failed(file, &format!("no sound {name}; is HF_ENDPOINT a hub?"));
        let name_in = |name| {
            let value = header(&response, name)?.trim_start_matches("W/");
            Some(value.trim_matches('"').to_owned()).filter(|value| is_plain_name(value))
        };
        let linked_etag = name_in("x-linked-etag");
        let size = header(&response, "x-linked-size")
            .or_else(|| header(&response, "content-length").filter(|_| status.is_success()))
            .and_then(|size| size.parse().ok());
        Ok(Lookup::Found(Remote {
            file: file.to_owned(),
            commit: name_in("x-repo-commit").ok_or_else(|| lacks("commit"))?,
            is_linked: linked_etag.is_some(),
            etag: (linked_etag.or_else(|| name_in("etag"))).ok_or_else(|| lacks("ETag"))?,
            size: size.ok_or_else(|| lacks("size"))?,
        }))
    }

    /// The commit that `revision` stands for, and its files. `None` if there is no such repository.
    pub fn list(&self, revision: &str) -> Result<Option<(String, Vec<String>)>> {
        const SUBJECT: &str = "the list of files";
        let route = format!("api/models/{}/revision/{revision}", self.repository);
        let body = self.retries().run(|| {
            let response = self.request(Method::GET, &route, SUBJECT, None)?;
            let body = match response.status() {
                StatusCode::OK => response.into_body().read_to_vec(),
                StatusCode::NOT_FOUND => return Ok(None),
                status => return Err(self.refused(SUBJECT, status).into()),
            };
            (body.map(Some)).map_err(|error| self.unreached(SUBJECT, &self.hub.endpoint, &error))
        })?;
        let Some(body) = body else {
            return Ok(None);
        };
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let commit = json["sha"].as_str().filter(|commit| is_plain_name(commit));
        let (Some(commit), Some(entries)) = (commit, json["siblings"].as_array()) else {
            return Err(self.failed(SUBJECT, "it is not sound; is HF_ENDPOINT a hub?"));
        };
        let files = entries.iter().filter_map(|it| it["rfilename"].as_str());
        Ok(Some((commit.to_owned(), files.map(Into::into).collect())))
    }

    /// One request for the bytes from `start` on. It names a range even for the whole file, since
    /// the hub serves its largest files in no other way.
    pub fn get(&self, remote: &Remote, start: u64) -> Result<Response<Body>, Fault> {
        let route = self.resolve(&remote.commit, &remote.file);
        let response = self.request(Method::GET, &route, &remote.file, Some(start))?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            status => Err(self.refused(&remote.file, status).into()),
        }
    }

    fn resolve(&self, revision: &str, file: &str) -> String {
        format!("{}/resolve/{revision}/{file}", self.repository)
    }

    /// A `HEAD` ends at the hub's last answer, since only the hub knows the file's commit.
    fn request(
        &self,
        method: Method,
        route: &str,
        file: &str,
        from_byte: Option<u64>,
    ) -> Result<Response<Body>, Fault> {
        let Hub {
            endpoint, token, ..
        } = self.hub;
        let is_hub = |url: &str| origin(url) == origin(endpoint);
        let mut url = format!("{endpoint}/{route}");
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url);
            request = request.header("accept-encoding", "identity");
            if let Some(from_byte) = from_byte {
                request = request.header("range", format!("bytes={from_byte}-"));
            }
            if let Some(token) = token.as_ref().filter(|_| is_hub(&url)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let response = (request.body(()).map_err(ureq::Error::from))
                .and_then(|request| self.agent.run(request))
                .map_err(|error| self.unreached(file, &url, &error))?;
            self.has_answered.set(true);
            let status = response.status();
            if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
                let error = self.failed(file, &format!("the hub answered {status}"));
                let pause = header(&response, "retry-after").and_then(parse_retry_after);
                return Err(Fault::Passing(error, pause));
            }
            let location = header(&response, "location");
            url = match location.filter(|_| status.is_redirection()) {
                Some(path) if path.starts_with('/') => format!("{}{path}", origin(&url)),
                Some(target) if method != Method::HEAD || is_hub(target) => target.to_owned(),
                _ => return Ok(response),
            };
        }
        Err(self.failed(file, "too many redirects").into())
    }

    fn unreached(&self, file: &str, url: &str, error: &ureq::Error) -> Fault {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Timeout};

        let was_cut = |kind| {
            [
                BrokenPipe,
                ConnectionAborted,
                ConnectionReset,
                UnexpectedEof,
            ]
            .contains(&kind)
        };
        let may_pass = match error {
            Io(error) if was_cut(error.kind()) => true,
            Io(_) | Timeout(_) | HostNotFound | ConnectionFailed => self.has_answered.get(),
            _ => false,
        };
        let problem = format!("{}: {error}", origin(url));
        match may_pass {
            true => Fault::Passing(self.failed(file, &problem), None),
            false => self
                .failed(
                    file,
                    &format!("{problem}; check the network and HF_ENDPOINT"),
                )
                .into(),
        }
    }

    fn refused(&self, file: &str, status: StatusCode) -> Error {
        let remedy = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "check the name, and set HF_TOKEN if the model is private or gated"
            }
            _ => "try again later",
        };
        self.failed(file, &format!("the hub answered {status}; {remedy}"))
    }

    pub fn failed(&self, file: &str, problem: &str) -> Error {
        let repository = self.repository;
        Error::Download(format!("cannot fetch {file} of {repository}: {problem}"))
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    let path = url.match_indices('/').nth(2);
    path.map_or(url, |(start, _)| &url[..start])
}
