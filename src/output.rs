//! Standard output and standard error. All text passes through here, so none can steer a terminal.

use anyhow::{Context as _, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use serde::Serialize;
use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct PipeClosed;

/// Writes data to standard output at once. Callers gather many small pieces into one call.
pub fn write(bytes: &[u8]) -> Result<()> {
    match write_to(io::stdout().lock(), bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// Writes to standard error. A failure to do so is no reason to stop the work.
pub fn write_error(bytes: &[u8]) {
    let _ = write_to(io::stderr().lock(), bytes);
}

pub fn note(text: impl Display) {
    write_error(format!("{text}\n").as_bytes());
}

/// `--json-messages`.
pub static TELLS_IN_JSON: AtomicBool = AtomicBool::new(false);

/// A note on which a program may want to act. Its kind is part of the interface, and its wording is not.
pub fn tell(kind: &str, message: impl Display) {
    if TELLS_IN_JSON.load(Ordering::Relaxed) {
        note(serde_json::json!({"kind": kind, "message": message.to_string()}));
    } else {
        note(format_args!("{kind}: {message}"));
    }
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

/// For `parallel`, whose jobs are the user's own commands: their colours and progress displays reach a terminal.
pub static SHOWS_COLOURS: AtomicBool = AtomicBool::new(false);

fn for_terminal(bytes: &[u8]) -> String {
    if SHOWS_COLOURS.load(Ordering::Relaxed) { escape_all_but_colours(bytes) } else { escape(bytes, &['\n', '\t']) }
}

/// A colour is `ESC [ numbers m`. grep follows each with `ESC [ K`, which clears the rest of the line.
fn escape_all_but_colours(bytes: &[u8]) -> String {
    const ESC: u8 = 0x1b;
    let is_colour = |piece: &[u8]| {
        let code = piece.strip_prefix(&[ESC, b'[']).unwrap_or_default();
        matches!(code.iter().find(|byte| !byte.is_ascii_digit() && !b";:".contains(byte)), Some(b'm' | b'K'))
    };
    let kept = ['\n', '\t', '\r', ESC as char];
    let pieces = bytes.chunk_by(|_, next| *next != ESC);
    pieces.map(|piece| escape(piece, if is_colour(piece) { &kept[..] } else { &kept[..3] })).collect()
}

/// The standard library's own writers take a descriptor that is not open for writing as a success.
fn write_to(stream: impl AsFd + IsTerminal, bytes: &[u8]) -> io::Result<()> {
    let escaped = stream.is_terminal().then(|| for_terminal(bytes));
    let mut rest = escaped.as_ref().map_or(bytes, String::as_bytes);
    while !rest.is_empty() {
        match rustix::io::write(&stream, rest) {
            Ok(written) => rest = &rest[written..],
            // Another program on the same pipe or terminal has made it non-blocking.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Text that fits one line of a table or a message, however long it was and whatever it held.
pub fn excerpt(text: &str) -> String {
    const MOST_CHARACTERS: usize = 200;
    match text.char_indices().nth(MOST_CHARACTERS) {
        Some((cut, _)) => on_one_line(&text[..cut]) + "…",
        None => on_one_line(text),
    }
}

pub fn on_one_line(text: &str) -> String {
    escape(text.as_bytes(), &[])
}

/// Spells control characters as JSON does, so that a line of JSON stays one.
fn escape(bytes: &[u8], kept: &[char]) -> String {
    let mut escaped = String::with_capacity(bytes.len());
    for character in String::from_utf8_lossy(bytes).chars() {
        match character {
            _ if !character.is_control() || kept.contains(&character) => escaped.push(character),
            '\n' => escaped.push_str("\\n"),
            '\r' => escaped.push_str("\\r"),
            '\t' => escaped.push_str("\\t"),
            _ => write!(escaped, "\\u{:04x}", u32::from(character)).expect("a string takes any text"),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(escape("a\x1b[2J\u{9b}\r\n中".as_bytes(), &['\n']), "a\\u001b[2J\\u009b\\r\n中");
    }

    #[test]
    fn colours_may_be_kept_while_other_sequences_are_spelled_out() {
        let text = b"\x1b[01;31m\x1b[Ka\r\x1b[2Jm\x1b]0;title\x07\x1b";
        assert_eq!(escape_all_but_colours(text), "\x1b[01;31m\x1b[Ka\r\\u001b[2Jm\\u001b]0;title\\u0007\\u001b");
    }

    #[test]
    fn an_excerpt_is_one_short_line() {
        assert_eq!(excerpt("a\nb"), "a\\nb");
        assert_eq!(excerpt(&"中".repeat(300)), "中".repeat(200) + "…");
    }
}
