//! The runner's end of its stream with the agent.

use super::AGENT;
use crate::container::inside;
use crate::wire::{AGENT_SOCKET, FromRunner, RunnerConfig, SLOT_DIR_VARIABLE, ToRunner};
use anyhow::Context;
use mio::Poll;
use rustix::event::{PollFd, PollFlags};
use scalebox_protocol::{Link, WireError, connect_unix};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

pub struct AgentLink {
    pub link: Link,
    /// The link's socket, for waiting on it alone.
    socket: UnixStream,
    pub registry: mio::Registry,
}

impl AgentLink {
    pub fn connect(poll: &Poll) -> anyhow::Result<Self> {
        let slot_dir = std::env::var_os(SLOT_DIR_VARIABLE).map_or(inside::SLOT_DIR.into(), PathBuf::from);
        let socket = connect_unix(&slot_dir.join(AGENT_SOCKET)).with_context(|| {
            format!("no agent waits in {}; a container's command needs {{{{VOLUMES}}}}", slot_dir.display())
        })?;
        socket.set_nonblocking(true)?;
        let mut link = Link::unix(mio::net::UnixStream::from_std(socket.try_clone()?));
        link.register(poll.registry(), AGENT)?;
        Ok(Self { link, socket, registry: poll.registry().try_clone()? })
    }

    pub fn send(&mut self, message: &FromRunner) {
        self.link.send(message);
    }

    fn wait_until(&self, ready: PollFlags) {
        let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, ready)], None);
    }

    pub fn flush_fully(&mut self) -> Result<(), WireError> {
        loop {
            self.link.flush(&self.registry)?;
            if self.link.unsent_bytes() == 0 {
                return Ok(());
            }
            self.wait_until(PollFlags::OUT);
        }
    }

    /// Any other message was meant for the slot before.
    pub fn receive_config(&mut self) -> Result<RunnerConfig, WireError> {
        loop {
            match self.link.receive()? {
                Some(ToRunner::Configure(config)) => return Ok(*config),
                Some(_) => {}
                None => self.wait_until(PollFlags::IN),
            }
        }
    }
}
