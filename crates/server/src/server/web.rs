//! HTTP connections. The loop accepts them and hands them to the web crate, whose thread starts with the first.

use super::{DASHBOARD, Server};
use crate::log;
use mio::Interest;
use mio::net::{TcpListener, TcpStream};
use scalebox_model::Role;
use scalebox_protocol::{Answer, Dashboard, RefusalKind, Reply, random_secret};
use scalebox_web::Web;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

impl Server {
    /// Listens for plain HTTP on loopback, from now until the server ends. With no port, any will do.
    pub(super) fn open_dashboard(&mut self, port: Option<u16>, role: Role) -> Answer {
        let port = self.listen_on_loopback(port).map_err(|error| {
            RefusalKind::Invalid.because(format!("cannot listen on 127.0.0.1:{}: {error}", port.unwrap_or(0)))
        })?;
        let token = self.dashboard_tokens.entry(role).or_insert_with(random_secret);
        Ok(Reply::Dashboard(Dashboard { address: format!("http://127.0.0.1:{port}/"), token: token.clone() }))
    }

    pub(super) fn check_web_token(&self, secret: &str) -> Answer {
        let rights = self.rights_of(secret).map_err(|why| RefusalKind::Denied.because(why))?;
        Ok(Reply::Role(rights.role().expect("a token has a role")))
    }

    fn listen_on_loopback(&mut self, wanted: Option<u16>) -> io::Result<u16> {
        let mut open = self.dashboards.iter().filter_map(|listener| Some(listener.local_addr().ok()?.port()));
        if let Some(port) = open.find(|port| wanted.is_none_or(|wanted| wanted == *port)) {
            return Ok(port);
        }
        let mut listener = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted.unwrap_or(0)).into())?;
        self.poll.registry().register(&mut listener, DASHBOARD, Interest::READABLE)?;
        let port = listener.local_addr()?.port();
        self.dashboards.push(listener);
        Ok(port)
    }

    pub(super) fn accept_dashboard(&mut self) -> io::Result<()> {
        let mut accepted = self.dashboards.iter().map(TcpListener::accept);
        let is_news =
            |result: &io::Result<_>| !matches!(result, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
        let (stream, _) = accepted.find(is_news).unwrap_or(Err(io::ErrorKind::WouldBlock.into()))?;
        self.hand_to_web(stream, None);
        Ok(())
    }

    /// Hands over the connections to the `--listen` port that have turned out to speak HTTP.
    pub(super) fn pass_on_http_streams(&mut self) {
        while let Some(stream) = self.peers.http_streams.pop() {
            self.hand_to_web(stream, self.identity.as_ref().map(|identity| identity.tls.clone()));
        }
    }

    fn hand_to_web(&mut self, stream: TcpStream, tls: Option<Arc<rustls::ServerConfig>>) {
        if self.web.is_none() {
            self.web = Web::start(self.home.clone()).map_err(|error| log(format!("cannot serve HTTP: {error}"))).ok();
        }
        if let Some(web) = &self.web {
            web.serve(stream.into(), tls);
        }
    }
}
