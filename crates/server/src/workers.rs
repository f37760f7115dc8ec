//! Slow work beside the loop: reading lists from the store, moving blobs, and packing code for hosts that lack it.

use crate::peers::Peers;
use mio::Waker;
use scalebox_engine::{PeerId, Stored};
use scalebox_model::{RunnerId, Text};
use scalebox_outside::Threads;
use scalebox_protocol::{Answer, BlobRequest, CodePart, FromServer, Read, RefusalKind, Reply, RequestId, ToAgent};
use scalebox_store::{Location, Reader};
use std::io::{self, BufWriter, Write};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex};

const MOST_READERS: usize = 4;
const CODE_PART_BYTES: usize = 256 << 10;

/// The last says whether to hide commands.
type Job = (PeerId, RequestId, Read, Option<scalebox_engine::ReadableApps>, bool);
type Done = (PeerId, RequestId, Answer);

pub(crate) struct Workers {
    store: Location,
    threads: Threads,
    waker: Arc<Waker>,
    jobs: (Sender<Job>, Arc<Mutex<Receiver<Job>>>),
    answers: (Sender<Done>, Receiver<Done>),
    readers: usize,
    open_jobs: usize,
    shipments: Vec<(PeerId, RunnerId, Receiver<CodePart>)>,
}

impl Workers {
    pub fn new(store: Location, threads: Threads, waker: Arc<Waker>) -> Self {
        let (sender, receiver) = channel();
        let jobs = (sender, Arc::new(Mutex::new(receiver)));
        Self { store, threads, waker, jobs, answers: channel(), readers: 0, open_jobs: 0, shipments: Vec::new() }
    }

    /// A reader is started only when all are busy, so an idle server has none.
    pub fn read(&mut self, job: Job) {
        self.open_jobs += 1;
        if self.readers < self.open_jobs.min(MOST_READERS) && self.start_reader().is_ok() {
            self.readers += 1;
        }
        if self.readers > 0 {
            return self.jobs.0.send(job).expect("the workers keep the receiver");
        }
        // The host has no room for a reader.
        let (store, waker, answers) = (self.store.clone(), self.waker.clone(), self.answers.0.clone());
        self.threads.start(move || {
            let _server_has_gone = (answers.send(answer(&store.reader(), job)), waker.wake());
        });
    }

    fn start_reader(&self) -> io::Result<()> {
        let (store, waker, jobs, answers) =
            (self.store.clone(), self.waker.clone(), self.jobs.1.clone(), self.answers.0.clone());
        let serve = move || {
            let mut reader = store.reader();
            while let Some(job) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
                reader = reader.ok().filter(Reader::is_connected).map_or_else(|| store.reader(), Ok);
                let _server_has_gone = (answers.send(answer(&reader, job)), waker.wake());
            }
        };
        std::thread::Builder::new().spawn(serve).map(drop)
    }

    pub fn back_up(&mut self, peer: PeerId, id: RequestId, file: Arc<tempfile::NamedTempFile>) {
        let store = self.store.clone();
        self.answer_on_own_thread(peer, id, move || {
            let made = store.reader().and_then(|reader| reader.back_up(file.path()));
            made.map(|()| Reply::Done)
                .map_err(|error| RefusalKind::Invalid.because(format!("cannot make a backup: {error}")))
        });
    }

    pub fn blob(&mut self, peer: PeerId, id: RequestId, dir: std::path::PathBuf, request: BlobRequest) {
        self.answer_on_own_thread(peer, id, move || crate::blobs::answer(&dir, request));
    }

    fn answer_on_own_thread(&mut self, peer: PeerId, id: RequestId, work: impl FnOnce() -> Answer + Send + 'static) {
        let (waker, answers) = (self.waker.clone(), self.answers.0.clone());
        self.open_jobs += 1;
        self.threads.start(move || {
            let _server_has_gone = (answers.send((peer, id, work())), waker.wake());
        });
    }

    pub fn ship_code(&mut self, peer: PeerId, runner: RunnerId, directory: String) {
        let (sender, receiver) = sync_channel(2);
        let parts = Parts { sender, waker: self.waker.clone() };
        self.threads.start(move || {
            let output = BufWriter::with_capacity(CODE_PART_BYTES, parts.clone());
            let packed = crate::code_archive::pack(directory.as_ref(), output);
            let _host_has_gone =
                parts.send(packed.map_or_else(|error| CodePart::Failed(error.to_string()), |()| CodePart::End));
        });
        self.shipments.push((peer, runner, receiver));
    }

    /// Sends the answers and the parts of code that are ready, the code no faster than its host takes it. Says whether
    /// more may be ready.
    pub fn send_results(&mut self, peers: &mut Peers) -> bool {
        for (peer, id, answer) in self.answers.1.try_iter() {
            self.open_jobs -= 1;
            peers.send(peer, &FromServer::Answer(id, answer));
        }
        let mut shipped = false;
        self.shipments.retain(|(peer, runner, parts)| {
            let Some(has_room) = peers.get(*peer).map(|peer| !peer.link.awaits_room()) else { return false };
            let Some(part) = has_room.then(|| parts.try_recv().ok()).flatten() else { return true };
            let goes_on = matches!(part, CodePart::Bytes(_));
            peers.send(*peer, &FromServer::Agent(ToAgent::Code(*runner, part)));
            shipped = true;
            goes_on
        });
        shipped
    }
}

fn answer(reader: &Stored<Reader>, (peer, id, read, only_app, hides_commands): Job) -> Done {
    let unreadable = |error| RefusalKind::Invalid.because(format!("the store cannot be read: {error}"));
    let mut answer = reader.as_ref().map_err(unreadable).and_then(|reader| reader.read(read, only_app));
    answer.iter_mut().filter(|_| hides_commands).for_each(Reply::hide_commands);
    (peer, id, answer)
}

#[derive(Clone)]
struct Parts {
    sender: SyncSender<CodePart>,
    waker: Arc<Waker>,
}

impl Parts {
    fn send(&self, part: CodePart) -> io::Result<()> {
        self.sender.send(part).map_err(|_| io::ErrorKind::BrokenPipe)?;
        self.waker.wake()
    }
}

impl Write for Parts {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(CodePart::Bytes(Text(bytes.into()))).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
