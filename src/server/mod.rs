//! The HTTP server. Each protocol is a thin translation of one request; the engine has the calling
//! thread to itself, and all that concerns text runs on the others.

mod access;
mod answer;
mod choice;
mod connections;
mod embeddings;
mod intake;
mod log;
mod metrics;
mod parameter;
mod protocols;
mod refusal;
mod request;
mod routes;
mod run;
mod service;
mod tokens;
mod worker;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use axum::middleware;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::engine::Scheduler;
use crate::error::{Error, Result};
use access::Gate;
use log::Log;
use routes::Shared;
use service::Service;
use worker::Command;

pub use access::Access;
#[cfg(test)]
pub use metrics::{Latencies, render as render_metrics};
pub use service::{Defaults, Model};

/// Requests that may wait, besides those that run.
pub const QUEUE: usize = 128;
/// These only write events: tokenizing and sampling go to threads that may block.
const THREADS: usize = 2;
/// How long clients get to read the ends of their answers before the server exits.
const FAREWELL: Duration = Duration::from_secs(5);

/// Answers 503 until [`Server::run`].
pub struct Server {
    runtime: Runtime,
    address: SocketAddr,
    shared: Arc<Shared>,
    close: oneshot::Sender<()>,
    connections: JoinHandle<()>,
    log: Arc<Log>,
}

impl Server {
    /// `log` gets a line for each request, if it has room.
    pub fn listen(host: &str, port: u16, access: Access, log: SyncSender<String>) -> Result<Self> {
        Self::try_listen(host, port, access, Arc::new(Log::new(log))).map_err(|error| {
            Error::Server(format!(
                "cannot listen on {host}, port {port}: {error}; choose another --host or --port"
            ))
        })
    }

    fn try_listen(host: &str, port: u16, access: Access, log: Arc<Log>) -> io::Result<Self> {
        let listener = TcpListener::bind((host, port))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let runtime = (Builder::new_multi_thread().worker_threads(THREADS))
            .enable_all()
            .build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let shared = Arc::new(Shared::new());
        let gate = Arc::new(Gate {
            access,
            on_loopback: address.ip().is_loopback(),
        });
        let router = routes::router(Arc::clone(&shared))
            .layer(middleware::from_fn_with_state(gate, access::guard))
            .layer(middleware::from_fn_with_state(
                Arc::clone(&log),
                log::record,
            ));
        let (close, closed) = oneshot::channel();
        Ok(Self {
            connections: runtime.spawn(connections::serve(listener, router, closed)),
            log,
            runtime,
            address,
            shared,
            close,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// From now on SIGINT and SIGTERM no longer end the process, but arrive here.
    pub fn signals(&self) -> Result<UnboundedReceiver<()>> {
        let (sender, signals) = unbounded_channel();
        let _inside = self.runtime.enter();
        #[cfg(unix)]
        for number in [libc::SIGINT, libc::SIGTERM] {
            let mut signal = tokio::signal::unix::signal(number.into())
                .map_err(|error| Error::Server(format!("cannot catch signals: {error}")))?;
            let sender = sender.clone();
            tokio::spawn(async move {
                while signal.recv().await.is_some() && sender.send(()).is_ok() {}
            });
        }
        #[cfg(not(unix))]
        tokio::spawn(async move {
            while tokio::signal::ctrl_c().await.is_ok() && sender.send(()).is_ok() {}
        });
        Ok(signals)
    }

    /// Serves until the first of `stops`, and then finishes the requests that it has taken. A second
    /// one abandons them.
    pub fn run(
        self,
        model: Model,
        scheduler: Scheduler,
        mut stops: UnboundedReceiver<()>,
    ) -> Result<()> {
        let (commands, inbox) = mpsc::channel();
        let service = Arc::new(Service::new(
            model,
            scheduler.engine(),
            commands.clone(),
            self.log,
        )?);
        let (shared, places) = (self.shared, scheduler.parallel() + QUEUE);
        shared.places.add_permits(places);
        shared.service.get_or_init(|| Arc::clone(&service));
        self.runtime.spawn(async move {
            stops.recv().await;
            shared.draining.store(true, Ordering::Relaxed);
            let outcome = tokio::select! {
                _ = shared.places.acquire_many(places as u32) => Ok(()),
                Some(()) = stops.recv() => {
                    Err(Error::Server("stopped before all answers were finished".into()))
                }
            };
            commands.send(Command::Quit(outcome)).ok();
        });

        let outcome = worker::work(scheduler, inbox, &service.statistics);
        self.close.send(()).ok();
        let farewell = async { tokio::time::timeout(FAREWELL, self.connections).await };
        self.runtime.block_on(farewell).ok();
        self.runtime.shutdown_background();
        outcome
    }
}
