//! Keeps what scripts print within bounds.

use crate::wire::{OUTPUT_CHUNK_BYTES, RunnerConfig, spool_file};
use scalebox_model::{Cause, Keep, Outcome, OutputPolicy, Text, limits};
use scalebox_protocol::{OutputPiece, Report, cut_mark};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

const LONGEST_INLINE_STDOUT: usize = 64 << 10;
/// In the slot's directory. A resident script prints before it is known for which attempt.
const OPEN_SPOOL: &str = "stdout";
/// How far a follower may fall behind before it misses output, and the most that it gets at a time.
const FOLLOWED_BYTES: usize = 1 << 20;

/// Keeps the start and the end of a text.
pub struct Capped {
    limit: usize,
    keep: Keep,
    head: Vec<u8>,
    /// The last bytes after the head: at least `tail_room` of them, if so many came.
    tail: Vec<u8>,
    tail_room: usize,
    total: u64,
}

impl Capped {
    pub fn new(policy: &OutputPolicy) -> Self {
        let limit = policy.text_bytes;
        Self { limit, keep: policy.keep, head: Vec::new(), tail: Vec::new(), tail_room: limit, total: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (head, tail) = bytes.split_at(bytes.len().min(self.limit - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        if self.tail.len() > 2 * self.tail_room {
            self.tail.drain(..self.tail.len() - self.tail_room);
        }
    }

    /// Reads only what may be kept, so that a huge file takes no longer than a small one.
    pub fn push_file(&mut self, file: &mut (impl io::Read + io::Seek)) -> io::Result<()> {
        io::copy(&mut io::Read::take(&mut *file, self.limit as u64), self)?;
        let (middle, end) = (file.stream_position()?, file.seek(io::SeekFrom::End(0))?);
        let last_part = file.seek(io::SeekFrom::Start(end.saturating_sub(self.tail_room as u64).max(middle)))?;
        self.total += last_part - middle;
        io::copy(&mut io::Read::take(file, self.tail_room as u64), self).map(drop)
    }

    /// The output after `offset`, for a client that follows the task. From now on, more is kept for that client.
    pub fn since(&mut self, offset: u64) -> OutputPiece {
        self.tail_room = self.limit.max(FOLLOWED_BYTES);
        if offset < self.head.len() as u64 {
            return piece(&self.head[offset as usize..], offset, 0);
        }
        let tail_start = self.total - self.tail.len() as u64;
        let start = offset.clamp(tail_start, self.total);
        piece(&self.tail[(start - tail_start) as usize..], start, start.saturating_sub(offset))
    }

    pub fn finish(self) -> Vec<u8> {
        if self.total <= self.limit as u64 {
            return self.head;
        }
        let marker = cut_mark(self.total);
        // A tiny limit is spent on the text, and the marker comes on top.
        let room = if self.limit >= 2 * marker.len() { self.limit - marker.len() } else { self.limit };
        let head_bytes = match self.keep {
            Keep::Head => room,
            Keep::Tail => 0,
            Keep::Both => room / 2,
        };
        let text = [self.head, self.tail].concat();
        let splits_character = |at: &usize| text.get(*at).is_some_and(|byte| byte & 0xC0 == 0x80);
        let head_end = (0..=head_bytes).rev().take(4).find(|at| !splits_character(at)).unwrap_or(head_bytes);
        let tail_start = text.len() - (room - head_bytes);
        let tail_start = (tail_start..).take(4).find(|at| !splits_character(at)).unwrap_or(tail_start);
        [&text[..head_end], marker.as_bytes(), &text[tail_start..]].concat()
    }
}

/// The first half of a character waits for the second, so that each piece can be shown as text.
fn piece(bytes: &[u8], start: u64, skipped: u64) -> OutputPiece {
    let bytes = &bytes[..bytes.len().min(FOLLOWED_BYTES)];
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    let whole = &bytes[..bytes.len() - if is_unfinished { last.len() } else { 0 }];
    OutputPiece { text: Text(whole.into()), skipped, next: start + whole.len() as u64 }
}

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub enum Stdout {
    Capped(Capped),
    /// Output that is never cut. It moves to a file when it grows long.
    Whole {
        held: Vec<u8>,
        path: PathBuf,
        file: Option<File>,
        total: u64,
    },
    /// Output that had to be kept whole, and could not be.
    Lost {
        reason: String,
        total: u64,
    },
}

impl Stdout {
    pub fn new(config: &RunnerConfig) -> Self {
        if config.output.whole_stdout {
            Self::Whole { held: Vec::new(), path: config.paths.slot_dir.join(OPEN_SPOOL), file: None, total: 0 }
        } else {
            Self::Capped(Capped::new(&config.output))
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        match self {
            Self::Capped(text) => text.push(bytes),
            Self::Lost { total, .. } => *total += bytes.len() as u64,
            Self::Whole { held, path, file, total } => {
                *total += bytes.len() as u64;
                let kept = match file {
                    _ if *total > limits::WHOLE_OUTPUT_BYTES => Err(io::Error::other(format!(
                        "it is past the limit of {} MiB; write it to a file, or set output_text_size if it is a log",
                        limits::WHOLE_OUTPUT_BYTES >> 20
                    ))),
                    Some(file) => file.write_all(bytes),
                    None if *total <= LONGEST_INLINE_STDOUT as u64 => held.write_all(bytes),
                    None => File::create(&path)
                        .and_then(|new| file.insert(new).write_all(&[&std::mem::take(held), bytes].concat())),
                };
                if let Err(error) = kept {
                    let _ = std::fs::remove_file(path);
                    *self = Self::lost(&error, *total);
                }
            }
        }
    }

    /// The output after `offset`, for a client that follows the task.
    pub fn since(&mut self, offset: u64) -> OutputPiece {
        match self {
            Self::Capped(text) => text.since(offset),
            Self::Lost { .. } => piece(&[], offset, 0),
            Self::Whole { held, file: None, .. } => piece(held.get(offset as usize..).unwrap_or_default(), offset, 0),
            Self::Whole { path, .. } => {
                let mut buffer = vec![0; FOLLOWED_BYTES];
                let length = File::open(path).and_then(|file| file.read_at(&mut buffer, offset));
                piece(&buffer[..length.unwrap_or(0)], offset, 0)
            }
        }
    }

    /// A log has the whole of what the record cannot keep.
    pub fn fails_task(&self, config: &RunnerConfig) -> bool {
        matches!(self, Self::Lost { .. }) && config.log.is_none()
    }

    fn lost(error: &io::Error, total: u64) -> Self {
        Self::Lost { reason: format!("standard output cannot be kept whole: {error}"), total }
    }

    /// Puts the text into the report, or leaves a long one where the agent looks for it. A loss fails the attempt.
    pub fn finish(self, config: &RunnerConfig, report: &mut Report) {
        match self {
            Self::Capped(text) => {
                if text.total > text.limit as u64 {
                    report.measured.details_mut().stdout_cut_from = Some(text.total);
                }
                report.measured.stdout = Text(text.finish());
            }
            Self::Whole { held, file: None, .. } => report.measured.stdout = Text(held),
            Self::Whole { path, total, .. } => {
                match std::fs::rename(path, spool_file(&config.paths.slot_dir, report.attempt)) {
                    Ok(()) => report.stdout_chunks = total.div_ceil(OUTPUT_CHUNK_BYTES) as u32,
                    Err(error) => Self::lost(&error, total).finish(config, report),
                }
            }
            Self::Lost { total, .. } if config.log.is_some() => {
                report.measured.stdout = Text(cut_mark(total).into());
                report.measured.details_mut().stdout_cut_from = Some(total);
            }
            Self::Lost { reason, total } => {
                report.outcome = Outcome::of(Cause::OutputLimit);
                let details = report.measured.details_mut();
                (details.message, details.stdout_cut_from) = (Some(reason), Some(total));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capped(text: &str, text_bytes: usize, keep: Keep) -> String {
        let mut capped = Capped::new(&OutputPolicy { text_bytes, keep, whole_stdout: false });
        text.as_bytes().chunks(7).for_each(|piece| capped.push(piece));
        String::from_utf8(capped.finish()).unwrap()
    }

    #[test]
    fn a_text_at_the_limit_is_whole() {
        assert_eq!(capped("0123456789", 10, Keep::Both), "0123456789");
    }

    #[test]
    fn each_mode_keeps_its_end_and_marks_the_cut() {
        for length in [193, 300, 5000] {
            let text = format!("first{}last", "x".repeat(length));
            for (keep, has_head, has_tail) in
                [(Keep::Head, true, false), (Keep::Tail, false, true), (Keep::Both, true, true)]
            {
                let kept = capped(&text, 200, keep);
                assert_eq!((kept.len(), kept.starts_with("first"), kept.ends_with("last")), (200, has_head, has_tail));
                assert!(kept.contains(&format!("truncated from {} bytes", text.len())), "{kept}");
            }
        }
    }

    #[test]
    fn a_follower_learns_what_it_missed_and_gets_whole_characters() {
        let mut capped = Capped::new(&OutputPolicy { text_bytes: 4, keep: Keep::Both, whole_stdout: false });
        capped.push(b"head--------------tail");
        let shown = |piece: OutputPiece| (piece.text.to_string(), piece.skipped, piece.next);
        assert_eq!([0, 4].map(|at| shown(capped.since(at))), [("head".into(), 0, 4), ("tail".into(), 14, 22)]);
        capped.push(&"now kept 数".as_bytes()[..10]);
        assert_eq!(shown(capped.since(22)), ("now kept ".into(), 0, 31));
    }

    #[test]
    fn a_cut_splits_no_character() {
        for limit in 0..130 {
            assert!(capped(&"数据".repeat(100), limit, Keep::Both).len() <= limit.max(150));
        }
    }
}
