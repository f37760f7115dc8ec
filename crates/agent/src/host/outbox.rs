//! What the agent has to tell the server, in order, and what it must tell again after a broken connection.

use crate::wire::OUTPUT_CHUNK_BYTES;
use scalebox_model::{AttemptId, RunnerId, Text};
use scalebox_protocol::{Call, FromAgent, Link, Report, RequestId, ToServer};
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::time::{Duration, Instant};

/// A message that nobody awaits may wait this long for others, which spares the server a wake-up and a commit.
const HOLD: Duration = Duration::from_millis(2);
/// Long output is read from its file only as fast as the connection takes it.
const MOST_UNSENT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Now,
    Soon,
}

enum Item {
    Message(Box<FromAgent>),
    Result { attempt: AttemptId, next_chunk: u32 },
}

struct Unconfirmed {
    /// The report as a whole message, so that sending it again copies nothing.
    finished: ToServer,
    batch: Vec<AttemptId>,
    spool: Option<(File, u32)>,
}

struct OpenCall {
    runner: RunnerId,
    attempt: Option<AttemptId>,
    id: RequestId,
    message: FromAgent,
}

#[derive(Default)]
pub struct Outbox {
    /// Whether the server has had a `Hello`. Messages before that are dropped, since `Hello` lists the agent's whole
    /// state.
    is_open: bool,
    queue: VecDeque<Item>,
    due: Option<Instant>,
    results: BTreeMap<AttemptId, Unconfirmed>,
    calls: Vec<OpenCall>,
}

impl Outbox {
    pub fn send(&mut self, message: FromAgent, urgency: Urgency) {
        self.push(Item::Message(Box::new(message)), urgency);
    }

    fn push(&mut self, item: Item, urgency: Urgency) {
        if self.is_open {
            self.queue.push_back(item);
            let due = Instant::now() + if urgency == Urgency::Now { Duration::ZERO } else { HOLD };
            self.due = self.due.into_iter().chain([due]).min();
        }
    }

    pub fn report(&mut self, report: Box<Report>, spool: Option<File>, urgency: Urgency) {
        let (attempt, batch) = (report.attempt, report.batch.clone());
        // The attempt has ended, so nobody waits for the answers to its calls.
        self.calls.retain(|call| call.attempt != Some(attempt));
        let spool = spool.map(|file| (file, report.stdout_chunks));
        self.results
            .insert(attempt, Unconfirmed { finished: ToServer::Agent(FromAgent::Finished(report)), batch, spool });
        self.push(Item::Result { attempt, next_chunk: 0 }, urgency);
    }

    pub fn confirm(&mut self, attempt: AttemptId) {
        self.results.remove(&attempt);
    }

    pub fn has_result(&self, attempt: AttemptId) -> bool {
        self.results.contains_key(&attempt)
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = AttemptId> {
        self.results.iter().flat_map(|(attempt, result)| result.batch.iter().chain([attempt]).copied())
    }

    pub fn call(&mut self, runner: RunnerId, attempt: Option<AttemptId>, call: Call, used_vtask_dir: bool) {
        let (id, message) = (call.id, FromAgent::Call { runner, attempt, call, used_vtask_dir });
        self.send(message.clone(), Urgency::Now);
        self.calls.push(OpenCall { runner, attempt, id, message });
    }

    /// Gives the slot that waits for the answer.
    pub fn answered(&mut self, id: RequestId) -> Option<RunnerId> {
        let position = self.calls.iter().position(|open| open.id == id)?;
        Some(self.calls.remove(position).runner)
    }

    pub fn forget_calls_of(&mut self, runner: RunnerId) {
        self.calls.retain(|call| call.runner != runner);
    }

    /// Queues the unconfirmed results and open calls again. Call it with each `Hello`.
    pub fn open(&mut self) {
        let results = self.results.keys().map(|&attempt| Item::Result { attempt, next_chunk: 0 });
        let calls = self.calls.iter().map(|open| Item::Message(Box::new(open.message.clone())));
        self.queue = results.chain(calls).collect();
        (self.is_open, self.due) = (true, Some(Instant::now()));
    }

    pub fn close(&mut self) {
        self.queue.clear();
        (self.is_open, self.due) = (false, None);
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Moves messages to the link until it holds enough.
    pub fn fill(&mut self, link: &mut Link) -> io::Result<()> {
        while link.unsent_bytes() < MOST_UNSENT_BYTES {
            match self.queue.pop_front() {
                None => {
                    self.due = None;
                    break;
                }
                Some(Item::Message(message)) if matches!(*message, FromAgent::Started(attempt) if self.is_finished_at_once(attempt)) =>
                    {}
                Some(Item::Message(message)) => link.send(&ToServer::Agent(*message)),
                Some(Item::Result { attempt, next_chunk: index }) => match self.results.get(&attempt) {
                    Some(Unconfirmed { spool: Some((file, chunks)), .. }) if index < *chunks => {
                        link.send(&ToServer::Agent(FromAgent::OutputChunk {
                            attempt,
                            index,
                            bytes: read_chunk(file, index)?,
                        }));
                        self.queue.push_front(Item::Result { attempt, next_chunk: index + 1 });
                    }
                    Some(result) => link.send(&result.finished),
                    None => {}
                },
            }
        }
        Ok(())
    }

    fn is_finished_at_once(&self, attempt: AttemptId) -> bool {
        self.results.get(&attempt).is_some_and(|result| result.spool.is_none())
    }
}

fn read_chunk(mut file: &File, index: u32) -> io::Result<Text> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(u64::from(index) * OUTPUT_CHUNK_BYTES))?;
    file.take(OUTPUT_CHUNK_BYTES).read_to_end(&mut bytes)?;
    Ok(Text(bytes))
}
