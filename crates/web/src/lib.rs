//! The HTTP API, metrics, the dashboard and reports.
//!
//! It is one more client of the server: it reaches the loop through the Unix socket, with the requests that the
//! command line uses. All of it runs on one thread of its own, which starts with the first connection.

mod api;
mod blocking;
mod budget;
mod connection;
mod dashboard;
mod error;
mod exact;
mod export;
mod guard;
mod metrics;
mod report;
mod server;

pub use exact::{ExactAttempt, ExactTask, base64_unless_utf8};
pub use export::{Export, ExportFormat, ExportStep};
pub use report::{AppReport, Section, size_text};

use axum::http::{StatusCode, header};
use connection::Tls;
use error::Problem;
use scalebox_model::limits;
use scalebox_protocol::Home;
use std::io;
use std::sync::Arc;
use tokio::sync::{Semaphore, mpsc};

/// Past the limit, this many more connections at a time are told so. Any others are closed.
const REFUSED_CONNECTIONS: usize = 64;

/// Dropping it ends its thread and every connection.
pub struct Web {
    connections: mpsc::UnboundedSender<(std::net::TcpStream, Tls)>,
}

impl Web {
    pub fn start(home: Home) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (connections, mut arrivals) = mpsc::unbounded_channel();
        let serve = async move {
            let rooms = [(routes(home), limits::HTTP_CONNECTIONS), (refusal_of_all(), REFUSED_CONNECTIONS)]
                .map(|(routes, places)| (routes, Arc::new(Semaphore::new(places))));
            while let Some((stream, tls)) = arrivals.recv().await {
                let free =
                    rooms.iter().find_map(|(routes, room)| Some((routes, room.clone().try_acquire_owned().ok()?)));
                if let Some((routes, place)) = free {
                    let served = connection::serve(stream, tls, routes.clone());
                    tokio::spawn(async move { drop((served.await, place)) });
                }
            }
        };
        std::thread::Builder::new().name("web".into()).spawn(move || runtime.block_on(serve))?;
        Ok(Self { connections })
    }

    /// The stream must be non-blocking, and unread.
    pub fn serve(&self, stream: std::net::TcpStream, tls: Tls) {
        let _the_thread_outlives_this = self.connections.send((stream, tls));
    }
}

fn routes(home: Home) -> axum::Router {
    api::routes()
        .route("/", axum::routing::get(dashboard::page))
        .fallback(|| async { Problem::not_found("there is no such route") })
        .layer(axum::extract::DefaultBodyLimit::disable())
        .layer(axum::middleware::from_fn_with_state(Arc::new(home), guard::guard))
}

fn refusal_of_all() -> axum::Router {
    let why = format!("the limit of {} open HTTP connections has been reached", limits::HTTP_CONNECTIONS);
    let refuse = async || ([(header::CONNECTION, "close")], Problem::new(StatusCode::SERVICE_UNAVAILABLE, why));
    axum::Router::new().fallback(refuse)
}
