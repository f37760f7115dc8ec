//! The connections on which `scalebox` commands inside a task reach their runner.

use mio::net::UnixListener;
use mio::{Interest, Registry, Token};
use scalebox_protocol::{Answer, Call, FromServer, Link, RequestId, ToServer, WireError, listen_unix};
use std::collections::HashMap;
use std::io;
use std::path::Path;

/// A call, with the task that its `--task-id` names.
pub type TaskCall = (Call, Option<scalebox_model::TaskId>);

pub struct Callers {
    listener: UnixListener,
    registry: Registry,
    /// Each caller's token is above the listener's.
    last_token: Token,
    links: HashMap<Token, Link>,
    awaited: HashMap<RequestId, Token>,
}

impl Callers {
    pub fn listen(path: &Path, registry: &Registry, token: Token) -> io::Result<Self> {
        let listener = listen_unix(path)?;
        listener.set_nonblocking(true)?;
        let mut listener = UnixListener::from_std(listener);
        registry.register(&mut listener, token, Interest::READABLE)?;
        let registry = registry.try_clone()?;
        Ok(Self { listener, registry, last_token: token, links: HashMap::new(), awaited: HashMap::new() })
    }

    /// Gives the calls that the new callers have sent already.
    pub fn accept(&mut self) -> Vec<TaskCall> {
        let mut calls = Vec::new();
        while let Ok((stream, _)) = self.listener.accept() {
            self.last_token.0 += 1;
            self.links.insert(self.last_token, Link::unix(stream));
            calls.append(&mut self.read(self.last_token));
            if let Some(link) = self.links.get_mut(&self.last_token)
                && link.register(&self.registry, self.last_token).is_err()
            {
                self.links.remove(&self.last_token);
            }
        }
        calls
    }

    /// The calls of a caller that has gone are dropped: it was killed, and they must not count for the next task.
    pub fn read(&mut self, token: Token) -> Vec<TaskCall> {
        let Some(link) = self.links.get_mut(&token) else { return Vec::new() };
        let mut calls = Vec::new();
        loop {
            match link.receive() {
                Ok(Some(ToServer::Call(call))) => calls.push((call, None)),
                Ok(Some(ToServer::CallFor(task, call))) => calls.push((call, Some(task))),
                Ok(None) => break,
                Err(WireError::Version { .. }) => {
                    // Our preamble lets the caller name both versions.
                    let _ = link.flush(&self.registry);
                    return self.close(token);
                }
                Ok(Some(_)) | Err(_) => return self.close(token),
            }
        }
        // With a new call there is nothing to send yet, and the preamble alone would wake the caller for nothing.
        if calls.is_empty() && link.awaits_room() && link.flush(&self.registry).is_err() {
            return self.close(token);
        }
        self.awaited.extend(calls.iter().map(|(call, _)| (call.id, token)));
        calls
    }

    fn close(&mut self, token: Token) -> Vec<TaskCall> {
        self.links.remove(&token);
        self.awaited.retain(|_, caller| *caller != token);
        Vec::new()
    }

    pub fn answer(&mut self, id: RequestId, answer: Answer) {
        let Some(token) = self.awaited.remove(&id) else { return };
        if let Some(link) = self.links.get_mut(&token) {
            link.send(&FromServer::Answer(id, answer));
            if link.flush(&self.registry).is_err() {
                self.close(token);
            }
        }
    }
}
