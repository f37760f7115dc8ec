//! Bytes to messages and back: a preamble that never changes, then frames of a length and a postcard body.

use crate::VERSION;
use scalebox_model::limits;
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, Read, Write};
use std::ops::Range;

const MAGIC: &[u8; 8] = b"SCALEBOX";
const PREAMBLE_BYTES: usize = MAGIC.len() + 4;
const LEAST_READ_BYTES: usize = 4 << 10;
const KEPT_BUFFER_BYTES: usize = 256 << 10;
/// The buffer grows by at most this much at a time, since new memory is slow to touch.
const MOST_READ_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the connection was closed")]
    Closed,
    #[error("the other side does not speak the scalebox protocol")]
    NotScalebox,
    #[error("the other side speaks protocol version {theirs}, and this scalebox speaks version {VERSION}")]
    Version { theirs: u32 },
    #[error("a message of {bytes} bytes is past the limit of {limit}")]
    TooLarge { bytes: usize, limit: usize },
    #[error("a message is garbled: {0}")]
    Garbled(#[from] postcard::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(crate) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

pub(crate) fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend([0; 4]);
    postcard::to_io(message, &mut *buffer).expect("a message can be written to memory");
    let length = u32::try_from(buffer.len() - start - 4).unwrap_or(u32::MAX);
    buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

pub enum Received<T> {
    Message(T),
    /// A whole message that would take long to decode.
    Large(LargeFrame),
    /// A part of such a message. The socket may hold more.
    Part,
}

pub struct LargeFrame {
    buffer: Vec<u8>,
    frame: Range<usize>,
}

impl LargeFrame {
    pub fn decode<T: DeserializeOwned>(self) -> Result<T, WireError> {
        Ok(postcard::from_bytes(&self.buffer[self.frame])?)
    }
}

/// Holds bytes until they make a whole message. It grows only as bytes arrive, whatever length a frame claims.
pub(crate) struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    greeted: bool,
    pub(crate) limit: usize,
}

impl Decoder {
    pub(crate) fn new() -> Self {
        Self { buffer: Vec::new(), start: 0, end: 0, greeted: false, limit: limits::FRAME_BYTES }
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.end - self.start
    }

    /// Reads once.
    pub(crate) fn fill(&mut self, source: &mut impl Read) -> Result<(), WireError> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == 0 && self.buffer.len() > KEPT_BUFFER_BYTES {
            self.buffer = Vec::new();
        }
        if self.buffer.len() - self.end < LEAST_READ_BYTES {
            let bytes = (self.end * 2).min(self.limit).max(self.end) + LEAST_READ_BYTES;
            if self.buffer.capacity() - self.end < LEAST_READ_BYTES {
                self.buffer.reserve_exact(bytes - self.buffer.len());
            }
            let bytes = bytes.min(self.buffer.capacity());
            self.buffer.resize(bytes.min(self.end + MOST_READ_BYTES), 0);
        }
        match source.read(&mut self.buffer[self.end..]) {
            Ok(0) => return Err(WireError::Closed),
            Ok(count) => self.end += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    pub(crate) fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, WireError> {
        self.next_frame()?.map(|frame| Ok(postcard::from_bytes(&self.buffer[frame])?)).transpose()
    }

    /// Like [`Decoder::next`], but a message of over `bytes` is left for the caller to decode.
    pub(crate) fn next_up_to<T: DeserializeOwned>(&mut self, bytes: usize) -> Result<Option<Received<T>>, WireError> {
        let Some(frame) = self.next_frame()? else { return Ok(None) };
        if frame.len() <= bytes {
            return Ok(Some(Received::Message(postcard::from_bytes(&self.buffer[frame])?)));
        }
        let rest = self.buffer[self.start..self.end].to_vec();
        (self.start, self.end) = (0, rest.len());
        Ok(Some(Received::Large(LargeFrame { buffer: std::mem::replace(&mut self.buffer, rest), frame })))
    }

    /// Where the next whole message lies in the buffer.
    fn next_frame(&mut self) -> Result<Option<Range<usize>>, WireError> {
        if !self.greeted {
            let held = &self.buffer[self.start..self.end];
            if held.iter().zip(MAGIC).any(|(theirs, ours)| theirs != ours) {
                return Err(WireError::NotScalebox);
            }
            let Some(&[.., a, b, c, d]) = held.first_chunk::<PREAMBLE_BYTES>() else { return Ok(None) };
            let theirs = u32::from_le_bytes([a, b, c, d]);
            if theirs != VERSION {
                return Err(WireError::Version { theirs });
            }
            self.start += PREAMBLE_BYTES;
            self.greeted = true;
        }
        let Some((length, rest)) = self.buffer[self.start..self.end].split_first_chunk() else { return Ok(None) };
        let bytes = u32::from_le_bytes(*length) as usize;
        if bytes > self.limit {
            return Err(WireError::TooLarge { bytes, limit: self.limit });
        }
        if rest.len() < bytes {
            return Ok(None);
        }
        self.start += 4 + bytes;
        Ok(Some(self.start - bytes..self.start))
    }
}

/// A blocking connection. Its preamble leaves with its first message, so a call costs one round trip.
pub struct Channel<S> {
    stream: S,
    decoder: Decoder,
    unsent: Vec<u8>,
}

impl<S: Read + Write> Channel<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, decoder: Decoder::new(), unsent: preamble() }
    }

    pub fn stream(&self) -> &S {
        &self.stream
    }

    pub fn stream_mut(&mut self) -> &mut S {
        &mut self.stream
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<(), WireError> {
        encode(message, &mut self.unsent);
        let written = self.stream.write_all(&self.unsent);
        self.unsent.clear();
        Ok(written?)
    }

    /// After a read timeout on the stream it can be called again: nothing is lost.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, WireError> {
        loop {
            if let Some(message) = self.decoder.next()? {
                return Ok(message);
            }
            self.decoder.fill(&mut self.stream)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Result<Option<String>, WireError> {
        let mut decoder = Decoder::new();
        decoder.fill(&mut &bytes[..])?;
        decoder.next()
    }

    #[test]
    fn messages_survive_arriving_a_byte_at_a_time() {
        let mut bytes = preamble();
        encode(&"first", &mut bytes);
        encode(&"second", &mut bytes);
        let (mut decoder, mut messages) = (Decoder::new(), Vec::<String>::new());
        for byte in bytes {
            decoder.fill(&mut &[byte][..]).unwrap();
            messages.extend(decoder.next().unwrap());
        }
        assert_eq!(messages, ["first", "second"]);
    }

    #[test]
    fn a_large_message_is_handed_over_whole_and_the_next_one_follows() {
        let (mut bytes, large) = (preamble(), "x".repeat(3 * MOST_READ_BYTES));
        ["first", &large, "last"].iter().for_each(|message| encode(message, &mut bytes));
        let (mut decoder, mut source, mut messages) = (Decoder::new(), &bytes[..], Vec::<(String, bool)>::new());
        while messages.len() < 3 {
            match decoder.next_up_to(100).unwrap() {
                Some(Received::Message(message)) => messages.push((message, false)),
                Some(Received::Large(frame)) => messages.push((frame.decode().unwrap(), true)),
                Some(Received::Part) | None => decoder.fill(&mut source).unwrap(),
            }
        }
        assert!(messages == [("first".into(), false), (large, true), ("last".into(), false)]);
    }

    #[test]
    fn another_version_is_refused_with_both_named() {
        let error = decode(b"SCALEBOX\x63\0\0\0").unwrap_err().to_string();
        assert!(error.contains("version 99") && error.contains(&format!("version {VERSION}")), "{error}");
    }

    #[test]
    fn strangers_and_oversized_frames_are_refused_at_once() {
        assert!(matches!(decode(b"GET"), Err(WireError::NotScalebox)));
        assert!(matches!(decode(&[preamble(), vec![0xff; 4]].concat()), Err(WireError::TooLarge { .. })));
    }
}
