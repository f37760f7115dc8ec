//! Task lines from a pipe or a file, in batches: large while input is plentiful, and at once when it goes quiet.

use crate::client::Client;
use crate::new_tasks::Template;
use crate::output;
use anyhow::{Context as _, Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use scalebox_model::{AppId, JOB_NUMBER, LineFormat, ModuleFields, NewTask, TaskLines, TextDecoder, limits};
use scalebox_protocol::Added;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

const BATCH_TASKS: usize = 5_000;
const BATCH_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;

/// How long a batch waits for more input.
#[derive(Clone, Copy)]
struct Linger {
    quiet: Duration,
    at_most: Duration,
}

/// The first batch waits long enough to see the whole of a short input, so that a bad line in it creates nothing.
const FIRST_BATCH: Linger = Linger { quiet: Duration::from_millis(100), at_most: Duration::from_millis(250) };
const LATER_BATCHES: Linger = Linger { quiet: Duration::from_millis(1), at_most: Duration::from_millis(20) };
/// How long the program at the other end of a pipe gets to start.
const FIRST_BYTE: Duration = Duration::from_millis(500);

/// How to read the lines of one app.
pub struct Syntax {
    pub format: LineFormat,
    /// The names that a line's first field may be.
    pub modules: Vec<String>,
    /// Whether some lines may name a module while others do not, as a task's own may.
    pub may_mix: bool,
    pub template: Template,
}

pub struct Input {
    file: File,
    name: String,
    syntax: Syntax,
    decoder: TextDecoder,
    unparsed: Unparsed,
    made: Option<MadeBodies>,
}

/// For input that a thread of this command writes, as records of a number, a space and a body.
struct MadeBodies {
    keeps_numbers: bool,
    /// Why the input has ended.
    end: Receiver<Result<()>>,
}

#[derive(Clone, Default)]
struct Unparsed {
    bytes: Vec<u8>,
    lines_before: u64,
    module_fields: ModuleFields,
    reach_the_end: bool,
}

impl Input {
    /// Standard input stands in for no path and for `-`. A terminal is read only if `-` asks for it.
    pub fn open(path: Option<&Path>, syntax: Syntax) -> Result<Option<Self>> {
        let (file, name) = match path {
            None if !may_read_stdin() => return Ok(None),
            Some(path) if path != "-" => {
                let name = path.display().to_string();
                (File::open(path).with_context(|| format!("cannot read {name}"))?, name)
            }
            _ => (File::from(io::stdin().as_fd().try_clone_to_owned()?), "standard input".into()),
        };
        Ok(Some(Self {
            file,
            name,
            syntax,
            decoder: TextDecoder::default(),
            unparsed: Unparsed::default(),
            made: None,
        }))
    }

    /// With `keeps_numbers`, each task has its body's place among them as a header.
    pub fn of_bodies(
        bodies: impl Iterator<Item = Result<Vec<u8>>> + Send + 'static,
        keeps_numbers: bool,
        template: Template,
    ) -> Result<Self> {
        let ((reader, mut writer), (sender, end)) = (io::pipe()?, channel());
        scalebox_outside::start_thread(move || {
            let write = |(body, number): (Result<Vec<u8>>, u64)| {
                Ok(writer.write_all(&[format!("{number} ").as_bytes(), &body?, b"\0"].concat())?)
            };
            let _ = sender.send(bodies.zip(1..).try_for_each(write));
        });
        Ok(Self {
            file: OwnedFd::from(reader).into(),
            name: "the input".into(),
            syntax: Syntax { format: LineFormat::NulSeparated, modules: Vec::new(), may_mix: false, template },
            decoder: TextDecoder::default(),
            unparsed: Unparsed::default(),
            made: Some(MadeBodies { keeps_numbers, end }),
        })
    }

    pub fn has_more(&self) -> bool {
        !(self.unparsed.reach_the_end && self.unparsed.bytes.is_empty())
    }

    /// Fails on a bad line anywhere in a regular file, or in as much of a pipe as has come.
    pub fn first_batch(&mut self) -> Result<Vec<NewTask>> {
        let start = if self.file.metadata()?.is_file() { Some(self.file.stream_position()?) } else { None };
        if let Some(start) = start {
            self.check_file()?;
            self.file.seek(SeekFrom::Start(start))?;
            (self.decoder, self.unparsed) = Default::default();
        }
        if self.is_readable_within(FIRST_BYTE)? {
            self.fill(FIRST_BATCH)?;
        }
        let mut tasks = Vec::new();
        self.parse_into(&mut tasks)?;
        if start.is_none() {
            self.check_what_has_come()?;
        }
        Ok(tasks)
    }

    /// Sends all that follows the first batch. The lines before a bad one are sent too.
    pub fn send_rest(
        &mut self,
        client: &mut Client,
        total: &mut Added,
        send: impl Fn(&mut Client, Vec<NewTask>) -> Result<Added>,
    ) -> Result<()> {
        while self.has_more() {
            if self.whole_lines().is_empty() {
                client.wait_for(self.file.as_fd())?;
            }
            self.fill(LATER_BATCHES)?;
            let mut tasks = Vec::new();
            let parsed = self.parse_into(&mut tasks);
            if !tasks.is_empty() {
                let added = send(client, tasks)?;
                total.created += added.created;
                total.skipped += added.skipped;
                total.warning = total.warning.take().or(added.warning);
            }
            parsed.map_err(|error| anyhow!("{error}; the lines before it were taken"))?;
        }
        Ok(())
    }

    fn check_file(&mut self) -> Result<()> {
        while self.has_more() {
            self.fill(LATER_BATCHES)?;
            self.parse_into(&mut Vec::new())?;
        }
        Ok(())
    }

    fn check_what_has_come(&mut self) -> Result<()> {
        let unparsed = self.unparsed.clone();
        while !self.whole_lines().is_empty() {
            self.parse_into(&mut Vec::new())?;
        }
        self.unparsed = unparsed;
        Ok(())
    }

    fn fill(&mut self, linger: Linger) -> Result<()> {
        let started = Instant::now();
        let mut chunk = Vec::new();
        while !self.unparsed.reach_the_end
            && self.unparsed.bytes.len() < BATCH_BYTES
            && started.elapsed() < linger.at_most
            && self.is_readable_within(linger.quiet)?
        {
            chunk.resize(READ_BYTES, 0);
            let unreadable = || format!("cannot read {}", self.name);
            let count = self.file.read(&mut chunk).with_context(unreadable)?;
            let (read, bytes) = (&chunk[..count], &mut self.unparsed.bytes);
            match self.syntax.format {
                LineFormat::NulSeparated => bytes.extend(read),
                _ => self.decoder.push(read, count == 0, bytes).with_context(unreadable)?,
            }
            self.unparsed.reach_the_end = count == 0;
            if let Some(made) = self.made.as_ref().filter(|_| count == 0) {
                made.end.recv()??;
            }
        }
        Ok(())
    }

    fn is_readable_within(&self, time: Duration) -> Result<bool> {
        let time = Timespec::try_from(time)?;
        Ok(rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&time)))? > 0)
    }

    /// An unfinished line counts once it is so long that the parser will refuse it.
    fn whole_lines(&self) -> &[u8] {
        let bytes = &self.unparsed.bytes;
        let separator = if self.syntax.format == LineFormat::NulSeparated { 0 } else { b'\n' };
        let end = bytes.iter().rposition(|&byte| byte == separator).map_or(0, |last| last + 1);
        let all_count = self.unparsed.reach_the_end || bytes.len() - end > 2 * limits::TASK_LINE_BYTES;
        if all_count { bytes } else { &bytes[..end] }
    }

    fn parse_into(&mut self, tasks: &mut Vec<NewTask>) -> Result<()> {
        let Syntax { format, modules, may_mix, template } = &self.syntax;
        let mut fields = std::mem::take(&mut self.unparsed.module_fields);
        let text = self.whole_lines();
        let mut lines = TaskLines::new(text, *format, |name| modules.iter().any(|module| module == name));
        let most = BATCH_TASKS.min(BATCH_BYTES / template.bytes().max(1));
        while tasks.len() < most
            && let Some(task) = lines.next()
        {
            let line = self.unparsed.lines_before + lines.line();
            let task = task.map_err(|error| error.message).and_then(|mut task| {
                self.made.iter().for_each(|made| made.take_number(&mut task));
                if !may_mix {
                    fields.check(line, &task).map_err(|why| why + ", or give --sink-module if the lines are data")?;
                }
                template.apply(task)
            });
            tasks.push(task.map_err(|message| anyhow!("{}, line {line}: {message}", self.name))?);
        }
        let (parsed_bytes, parsed_lines) = (text.len() - lines.input().len(), lines.line());
        self.unparsed.bytes.drain(..parsed_bytes);
        self.unparsed.lines_before += parsed_lines;
        self.unparsed.module_fields = fields;
        Ok(())
    }
}

impl MadeBodies {
    fn take_number(&self, task: &mut NewTask) {
        let digits = task.body.0.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let number = task.body.0.drain(..=digits).take(digits).map(char::from).collect();
        task.headers.extend(self.keeps_numbers.then_some((JOB_NUMBER.into(), number)));
    }
}

/// `nohup` replaces a terminal with a file that is open only for writing.
pub fn may_read_stdin() -> bool {
    let is_write_only = fcntl_getfl(io::stdin()).is_ok_and(|flags| flags & OFlags::ACCMODE == OFlags::WRONLY);
    !is_write_only && !io::stdin().is_terminal()
}

pub fn has_piped_bytes() -> bool {
    may_read_stdin() && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes > 0)
}

pub fn new_stream_id() -> scalebox_model::InputId {
    u64::from(u32::from_le_bytes(scalebox_protocol::random_bytes())).into()
}

/// Ends the client's input stream, as broken if sending failed.
pub fn end_stream<T>(client: &mut Client, sent: Result<T>) -> Result<T> {
    use scalebox_protocol::InputState::{Broken, Closed};
    let ended = client.end_input(sent.as_ref().map_or_else(|error| Broken(format!("{error:#}")), |_| Closed));
    sent.and_then(|sent| ended.map(|()| sent))
}

pub fn note_skipped(added: &Added, app: AppId) {
    output::warn(added.warning.as_slice());
    if added.skipped > 0 {
        output::note(format_args!(
            "skipped {} that app {app} has already",
            scalebox_model::counted(added.skipped, "task")
        ));
    }
}
