//! The tasks that a task follows or gathers: their lists for its command, their part of its key, and `gathered.jsonl`.

use crate::reuse::{MemberHash, MembersHash};
use crate::wire::RunnerConfig;
use scalebox_model::{Lists, Member, Product, ResultHash, TaskId, Text, module_variable};
use scalebox_protocol::{Ask, MemberOutput, Reply, Request, ask};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Beyond this, the lines wait in a file.
const MOST_HELD_BYTES: usize = 4 << 20;

struct Entry {
    /// Its module's place among the followed ones, and its own place there.
    order: (usize, Vec<u64>),
    words: Vec<String>,
    hash: MemberHash,
    line: Range<u64>,
}

#[derive(Default)]
pub struct Members {
    entries: Vec<Entry>,
    /// Of those that have outputs.
    pub products: Vec<Product>,
    /// The lines, in the order in which they came: first those in the file, and then those in memory.
    spool: Option<File>,
    spooled: u64,
    held: Vec<u8>,
}

impl Members {
    pub fn add(&mut self, config: &RunnerConfig, member: &Member, stdout: &Text) -> io::Result<()> {
        if self.held.len() > MOST_HELD_BYTES {
            if self.spool.is_none() {
                let path = config.paths.slot_dir.join("members");
                self.spool = Some(File::options().read(true).write(true).create(true).truncate(true).open(&path)?);
                std::fs::remove_file(path)?;
            }
            self.spool.iter_mut().try_for_each(|spool| spool.write_all(&self.held))?;
            self.spooled += std::mem::take(&mut self.held).len() as u64;
        }
        let start = self.held.len();
        let hash = MemberHash::of(member, stdout, &mut self.held);
        self.products.extend(member.product.iter().filter(|product| !product.outputs.is_empty()).cloned());
        let followed = config.files.followed.iter().position(|followed| *followed == member.module);
        self.entries.push(Entry {
            order: (followed.unwrap_or_default(), member.order.clone()),
            words: member.words(),
            hash,
            line: self.spooled + start as u64..self.spooled + self.held.len() as u64,
        });
        Ok(())
    }

    /// Call it once all have been added. Gives their lists, and their part of the task's key.
    pub fn sort(&mut self, config: &RunnerConfig) -> (Lists, ResultHash) {
        self.entries.sort_by(|a, b| a.order.cmp(&b.order));
        let (mut lists, mut hash) = (vec![Vec::new(); config.files.followed.len()], MembersHash::new(&config.files));
        for entry in &mut self.entries {
            lists.get_mut(entry.order.0).into_iter().for_each(|list| list.append(&mut entry.words));
            hash.add(&entry.hash);
        }
        (config.files.followed.iter().map(|module| module_variable(module)).zip(lists).collect(), hash.finish())
    }

    pub fn write_lines(&self, output: &mut impl Write) -> io::Result<()> {
        let mut buffer = Vec::new();
        for Entry { line, .. } in &self.entries {
            match self.spool.as_ref().filter(|_| line.start < self.spooled) {
                Some(spool) => {
                    buffer.resize((line.end - line.start) as usize, 0);
                    spool.read_exact_at(&mut buffer, line.start)?;
                    output.write_all(&buffer)?;
                }
                None => output
                    .write_all(&self.held[(line.start - self.spooled) as usize..(line.end - self.spooled) as usize])?,
            }
        }
        output.flush()
    }
}

/// Reads a task's members and their standard output from the server, a page or a piece of output at a time.
pub struct Download {
    task: TaskId,
    after: TaskId,
    /// What is left of the last page, in reverse. The next one lacks the pieces of its output from this number on.
    page: Vec<MemberOutput>,
    next_chunk: u32,
    pub members: Members,
}

impl Download {
    pub fn new(task: TaskId) -> Self {
        Self { task, after: TaskId(0), page: Vec::new(), next_chunk: 0, members: Members::default() }
    }

    pub fn request(&self) -> Request {
        match self.page.last() {
            Some(next) => ask::OutputChunk { attempt: next.attempt, index: self.next_chunk }.into_request(),
            None => ask::Members { task: self.task, after: self.after }.into_request(),
        }
    }

    /// Says whether that was the last reply.
    pub fn take(&mut self, config: &RunnerConfig, reply: Reply) -> io::Result<bool> {
        match (reply, self.page.last_mut()) {
            (Reply::Bytes(chunk), Some(next)) => {
                next.stdout.0.extend(chunk.0);
                self.next_chunk += 1;
            }
            (Reply::Members(page), None) if page.is_empty() => return Ok(true),
            (Reply::Members(page), None) => self.page = page.into_iter().rev().collect(),
            _ => return Err(io::Error::other("the server gave an answer of the wrong kind")),
        }
        while let Some(whole) = self.page.pop_if(|next| next.stdout_chunks == self.next_chunk) {
            self.members.add(config, &whole.member, &whole.stdout)?;
            (self.after, self.next_chunk) = (whole.member.task, 0);
        }
        Ok(false)
    }
}
