//! Slow work, done on other threads so that the agent's loop never waits for it.

use super::code::{CodeCopy, CodeKey};
use crate::container::{Engine, EngineAway, Image};
use crate::gates::Scan;
use mio::{Registry, Token, Waker};
use scalebox_model::{CleanupId, RunnerId};
use scalebox_outside::Threads;
use scalebox_protocol::{DialError, SlotEnd, TlsStream};
use std::io;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};

pub enum Done {
    Dialled(Result<Box<TlsStream>, DialError>),
    ServerRestarted(anyhow::Result<()>),
    Unpacked(CodeKey, Result<CodeCopy, String>),
    ImageFetched((Engine, String), Result<Image, SlotEnd>),
    Scanned(Box<Scan>),
    Cleaned(CleanupId),
    Synced(super::syncer::Device, Result<(), String>),
    Sampled(Box<crate::sample::Sample>),
    /// Nothing of the slot is left. With its launcher's status, if that ended by itself.
    Swept(RunnerId, Option<ExitStatus>, Result<(), EngineAway>),
}

#[derive(Clone)]
pub struct Jobs {
    results: mpsc::Sender<Done>,
    waker: Arc<Waker>,
    pub threads: Threads,
}

impl Jobs {
    pub fn new(registry: &Registry, token: Token) -> io::Result<(Self, mpsc::Receiver<Done>)> {
        let (results, receiver) = mpsc::channel();
        Ok((Self { results, waker: Arc::new(Waker::new(registry, token)?), threads: Threads::new()? }, receiver))
    }

    pub fn start(&self, work: impl FnOnce() -> Done + Send + 'static) {
        let jobs = self.clone();
        self.threads.start(move || jobs.deliver(work()));
    }

    /// It fails only when the agent is exiting.
    pub fn deliver(&self, done: Done) {
        let _ = self.results.send(done);
        let _ = self.waker.wake();
    }
}
