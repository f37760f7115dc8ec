//! Decoding large messages beside the loop, and giving their memory back to the system afterwards.

use mio::Waker;
use scalebox_engine::PeerId;
use scalebox_outside::Threads;
use scalebox_protocol::{LargeFrame, ToServer, WireError};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

/// A message of this size takes the loop about 20 ms to decode, at worst.
pub(crate) const LARGE_BYTES: usize = 1 << 20;

pub(crate) type Decoded = Result<ToServer, WireError>;
type Done = (PeerId, Decoded);

pub(crate) struct LargeMessages {
    threads: Threads,
    waker: Arc<Waker>,
    decoded: (Sender<Done>, Receiver<Done>),
    has_used_memory: bool,
}

impl LargeMessages {
    pub fn new(threads: Threads, waker: Arc<Waker>) -> Self {
        Self { threads, waker, decoded: channel(), has_used_memory: false }
    }

    pub fn decode(&self, peer: PeerId, frame: LargeFrame) {
        let (waker, decoded) = (self.waker.clone(), self.decoded.0.clone());
        self.threads.start(move || {
            let _server_has_gone = (decoded.send((peer, frame.decode())), waker.wake());
        });
    }

    pub fn next_decoded(&mut self) -> Option<Done> {
        let decoded = self.decoded.1.try_recv().ok()?;
        self.has_used_memory = true;
        Some(decoded)
    }

    /// Call it when the engine holds no input. The allocator would keep a large message's many small blocks for ever.
    pub fn release_memory(&mut self) {
        if std::mem::take(&mut self.has_used_memory) {
            // SAFETY: it only returns free memory to the kernel.
            #[cfg(target_env = "gnu")]
            self.threads.start(|| _ = unsafe { libc::malloc_trim(0) });
        }
    }
}
