//! Slow work, done on other threads so that the agent's loop never waits for it.

use super::code::{CodeCopy, CodeKey};
use crate::container::{ContainerEngine, EngineUnavailable, Image};
use crate::gates::Measurement;
use mio::{Registry, Token, Waker};
use scalebox_model::{CleanupId, RunnerId};
use scalebox_outside::Threads;
use scalebox_protocol::{Cleanup, DialError, SlotEnd, TlsStream};
use std::io;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};

pub enum JobResult {
    Dialled(Result<Box<TlsStream>, DialError>),
    ServerRestarted(anyhow::Result<()>),
    Unpacked(CodeKey, Result<CodeCopy, String>),
    ImageFetched((ContainerEngine, String), Result<Image, SlotEnd>),
    Measured(Box<Measurement>),
    Cleaned(CleanupId, Cleanup),
    Synced(super::syncer::Device, Result<(), String>),
    Sampled(Box<crate::sample::Sample>),
    MemoryRead(crate::memory::Reading),
    /// Nothing of the slot is left. The status is its launcher's, if that exited by itself.
    Swept(RunnerId, Option<ExitStatus>, Result<(), EngineUnavailable>),
}

#[derive(Clone)]
pub struct Jobs {
    results: mpsc::Sender<JobResult>,
    waker: Arc<Waker>,
    pub threads: Threads,
}

impl Jobs {
    pub fn new(registry: &Registry, token: Token) -> io::Result<(Self, mpsc::Receiver<JobResult>)> {
        let (results, receiver) = mpsc::channel();
        Ok((Self { results, waker: Arc::new(Waker::new(registry, token)?), threads: Threads::new()? }, receiver))
    }

    pub fn start(&self, work: impl FnOnce() -> JobResult + Send + 'static) {
        let jobs = self.clone();
        self.threads.start(move || jobs.deliver(work()));
    }

    /// Errors are ignored: the channel closes only when the agent is exiting.
    pub fn deliver(&self, done: JobResult) {
        let _ = self.results.send(done);
        let _ = self.waker.wake();
    }
}
