//! Takes connections, and closes those that do nothing.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tokio_io_timeout::TimeoutStream;

pub const MOST_CONNECTIONS: usize = 2048;
/// For a request's head to arrive, from the connection's start or from its last response.
const IDLE_TIME: Duration = Duration::from_secs(30);
/// For a client to take any more of a response.
const WRITE_TIME: Duration = Duration::from_secs(300);
/// A connection this young may have its first request on the way.
const GRACE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(50);
/// Of each connection, and so the limit of a request's head.
const BUFFER_BYTES: usize = 64 << 10;

/// Serves until `close`, and then until the last response has been written.
pub async fn serve(listener: TcpListener, router: Router, close: oneshot::Receiver<()>) {
    // Each connection has a receiver. A message tells it to end, once it has answered.
    let dismissal = watch::Sender::new(());
    let accept = async {
        loop {
            let has_room = dismissal.receiver_count() < MOST_CONNECTIONS;
            match if has_room {
                Some(listener.accept().await)
            } else {
                None
            } {
                Some(Ok((stream, _))) => {
                    tokio::spawn(converse(stream, router.clone(), dismissal.subscribe()));
                }
                Some(Err(error)) if error.kind() == ErrorKind::ConnectionAborted => {}
                // Connections or file handles have run out, so those that are idle make room.
                _ => {
                    dismissal.send_replace(());
                    sleep(PAUSE).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        _ = close => {}
    }
    drop(listener);
    dismissal.send_replace(());
    dismissal.closed().await;
}

async fn converse(stream: TcpStream, router: Router, mut dismissal: watch::Receiver<()>) {
    stream.set_nodelay(true).ok();
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(WRITE_TIME));
    let (router, has_asked) = (TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_asked.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let mut connection = pin!(
        (http1::Builder::new().timer(TokioTimer::new()))
            .header_read_timeout(IDLE_TIME)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(Box::pin(stream)), service)
    );
    let dismissed = async {
        sleep(GRACE).await;
        dismissal.changed().await
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = dismissed => {}
    }
    // A graceful end would wait for the rest of a first head that has begun.
    if has_asked.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}
