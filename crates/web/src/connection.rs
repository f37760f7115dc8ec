//! One connection, from its first byte to its end. No client keeps one by doing nothing.

use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use scalebox_model::limits;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// For a TLS handshake, and for the head of each request.
const TIMEOUT: Duration = Duration::from_secs(10);
/// For a client that takes nothing of its answer.
const UNREAD_PATIENCE_MS: u32 = 60_000;
const TLS_HANDSHAKE: u8 = 0x16;
const USE_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\n\r\nThis port speaks TLS: use https://\n";

pub(crate) type Tls = Option<Arc<rustls::ServerConfig>>;

pub(crate) async fn serve(stream: std::net::TcpStream, tls: Tls, routes: axum::Router) -> io::Result<()> {
    rustix::net::sockopt::set_tcp_user_timeout(&stream, UNREAD_PATIENCE_MS)?;
    let mut stream = TcpStream::from_std(stream)?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return serve_http(stream, routes).await };
    let mut first = [0];
    timeout(TIMEOUT, stream.peek(&mut first)).await??;
    if first != [TLS_HANDSHAKE] {
        stream.write_all(USE_HTTPS).await?;
        return close(stream).await;
    }
    serve_http(timeout(TIMEOUT, tokio_rustls::TlsAcceptor::from(tls).accept(stream)).await??, routes).await
}

async fn serve_http(mut stream: impl AsyncRead + AsyncWrite + Unpin, routes: axum::Router) -> io::Result<()> {
    let mut http = hyper::server::conn::http1::Builder::new();
    // With room past the limit, the guard refuses most long heads, and it can say why.
    http.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(2 * limits::HTTP_HEAD_BYTES);
    match http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(routes)).await {
        Err(error) if !error.is_parse() => Err(io::Error::other(error)),
        _ => close(stream).await,
    }
}

/// A client that is still sending a refused request reads the refusal only if the rest is taken from it.
async fn close(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    stream.shutdown().await?;
    timeout(TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}
