//! Starting threads and processes on a host that may be short of them.

use rustix::io::Errno;
use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::Builder;
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(50);
/// No room for a process or thread, no memory, and no room for an open file in this process or on the host.
const SHORTAGES: [(Errno, &str); 4] = [
    (Errno::AGAIN, "resource temporarily unavailable"),
    (Errno::NOMEM, "cannot allocate memory"),
    (Errno::MFILE, "too many open files"),
    (Errno::NFILE, "too many open files in system"),
];

/// Whether a start or an open has failed for a reason that passes when other work ends.
fn is_shortage(error: &io::Error) -> bool {
    SHORTAGES.iter().any(|(code, _)| Errno::from_io_error(error) == Some(*code))
}

/// For a message of ours, which ends with its cause.
pub fn ends_in_shortage(message: &str) -> bool {
    SHORTAGES.iter().any(|(code, _)| message.ends_with(&io::Error::from(*code).to_string()))
}

/// For another program's complaint, such as that of a container engine's client.
pub fn names_shortage(complaint: &str) -> bool {
    let complaint = complaint.to_lowercase();
    SHORTAGES.iter().any(|(_, words)| complaint.contains(words))
}

/// Tries again for as long as a shortage is in the way.
pub fn outwait_shortage<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error) if is_shortage(&error) => std::thread::sleep(PAUSE),
            result => return result,
        }
    }
}

type Work = Box<dyn FnOnce() + Send>;

/// Gives the work back if no thread can be started.
fn try_thread(work: Work) -> Result<(), Work> {
    let shared = Arc::new(Mutex::new(Some(work)));
    let take = move || shared.lock().ok().and_then(|mut work| work.take()).expect("the work is taken once");
    let take_back = take.clone();
    Builder::new().spawn(move || take()()).map(drop).map_err(|_| take_back())
}

/// Waits until the host has room for the thread.
pub fn start_thread(work: impl FnOnce() + Send + 'static) {
    let mut work: Work = Box::new(work);
    while let Err(refused) = try_thread(work) {
        work = refused;
        std::thread::sleep(PAUSE);
    }
}

/// Gives each job a thread of its own. While the host has no room for one, jobs take turns on a spare thread, so the
/// caller never waits. A job must therefore end by itself.
#[derive(Clone)]
pub struct Threads {
    spare: mpsc::Sender<Work>,
}

impl Threads {
    pub fn new() -> io::Result<Self> {
        let (spare, jobs) = mpsc::channel();
        let serve = move || jobs.into_iter().filter_map(|job| try_thread(job).err()).for_each(|job| job());
        Builder::new().spawn(serve).map(|_| Self { spare })
    }

    pub fn start(&self, job: impl FnOnce() + Send + 'static) {
        if let Err(job) = try_thread(Box::new(job)) {
            self.spare.send(job).expect("the spare thread runs until its senders are dropped");
        }
    }
}
