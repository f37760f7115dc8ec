//! The HTTP API, metrics, the dashboard and reports.
//!
//! It is one more client of the server: it reaches the loop through the Unix socket, with the requests that the
//! command line uses. All of it runs on one thread of its own, which starts with the first connection.

mod api;
mod dashboard;
mod error;
mod export;
mod guard;
mod metrics;
mod report;
mod server;

pub use export::{Export, ExportFormat};
pub use report::{AppReport, Section};

use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use scalebox_model::limits;
use scalebox_protocol::Home;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

/// For a TLS handshake, and for the head of each request.
const PATIENCE: Duration = Duration::from_secs(10);
const TLS_HANDSHAKE: u8 = 0x16;
const USE_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\n\r\nThis port speaks TLS: use https://\n";

type Tls = Option<Arc<rustls::ServerConfig>>;

/// Dropping it ends its thread and every connection.
pub struct Web {
    connections: mpsc::UnboundedSender<(std::net::TcpStream, Tls)>,
}

impl Web {
    pub fn start(home: Home) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (connections, mut arrivals) = mpsc::unbounded_channel();
        let serve = async move {
            let (routes, room) = (routes(home), Arc::new(Semaphore::new(limits::HTTP_CONNECTIONS)));
            while let Some((stream, tls)) = arrivals.recv().await {
                if let Ok(place) = room.clone().try_acquire_owned() {
                    let served = serve_connection(stream, tls, routes.clone());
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
        .fallback(|| async { error::Problem::new(axum::http::StatusCode::NOT_FOUND, "there is no such route") })
        .layer(axum::extract::DefaultBodyLimit::disable())
        .layer(axum::middleware::from_fn_with_state(Arc::new(home), guard::guard))
}

async fn serve_connection(stream: std::net::TcpStream, tls: Tls, routes: axum::Router) -> io::Result<()> {
    let mut stream = TcpStream::from_std(stream)?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return serve_http(stream, routes).await };
    let mut first = [0];
    timeout(PATIENCE, stream.peek(&mut first)).await??;
    if first != [TLS_HANDSHAKE] {
        // To close with the request unread would reset the connection, and lose the answer.
        let _length = stream.read(&mut vec![0; 8 << 10]).await?;
        return stream.write_all(USE_HTTPS).await;
    }
    serve_http(timeout(PATIENCE, tokio_rustls::TlsAcceptor::from(tls).accept(stream)).await??, routes).await
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin, routes: axum::Router) -> io::Result<()> {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(limits::HTTP_HEAD_BYTES);
    let served = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).without_shutdown();
    let mut stream = served.await.map_err(io::Error::other)?.io.into_inner();
    // A client that is still sending a refused body reads the refusal only if the rest is taken from it.
    stream.shutdown().await?;
    timeout(PATIENCE, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}
