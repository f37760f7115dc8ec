//! The bytes that pass between the driver, this command and the workers. `python/scalebox/_frames.py` is the other side.
//!
//! A *frame* is a kind (1 byte), a number (8), a length (4) and so many bytes, with numbers in little-endian order.
//! *Items* are byte strings in a row, each after its length (4). A task's body and its result are items in base64.

use base64::prelude::{BASE64_STANDARD, Engine};
use std::io::{self, Read};

/// The number is a call's, unless the variant says otherwise.
pub enum FromDriver {
    /// Items: the function's name, the function, a digest of the call if it is to be reused, and the arguments.
    Call(u64, Vec<u8>),
    /// Cancels those of the calls that have not started. Unless the number is 0, they are the reply to that question.
    Withdraw(u64, Vec<u64>),
    /// The reply to the question lists those of the calls that a worker has started.
    FindStarted(u64, Vec<u64>),
    /// Asks for [`ToDriver::Echo`].
    Echo,
    /// All calls have been answered.
    Finish,
    /// Stops all calls.
    Abort,
}

#[derive(Clone, Copy)]
pub enum ToDriver {
    /// JSON with the app, its directory of blobs, and how many workers it may get.
    Opened,
    /// What a worker has answered.
    Answer,
    /// Items: an earlier app's id, and what its worker answered.
    EarlierAnswer,
    Cancelled,
    /// This and the next three hold a message.
    Crashed,
    TimedOut,
    Note,
    /// The last frame after an error.
    Broken,
    Echo,
    /// The calls that answer a question. It goes on the driver's socket, since the asker may be the thread that reads
    /// all other frames.
    Reply,
}

/// The first byte of a worker's answer for a call that has returned.
pub const RETURNED: u8 = 0;

impl FromDriver {
    pub fn read(source: &mut impl Read) -> io::Result<Self> {
        let (mut kind, mut number, mut length) = ([0], [0; 8], [0; 4]);
        [&mut kind[..], &mut number, &mut length].into_iter().try_for_each(|field| source.read_exact(field))?;
        let (number, mut bytes) = (u64::from_le_bytes(number), vec![0; u32::from_le_bytes(length) as usize]);
        source.read_exact(&mut bytes)?;
        let calls = || bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(match kind[0] {
            0 => Self::Call(number, bytes),
            1 => Self::Withdraw(number, calls()),
            2 => Self::FindStarted(number, calls()),
            3 => Self::Echo,
            4 => Self::Finish,
            5 => Self::Abort,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        })
    }
}

impl ToDriver {
    pub fn write(self, number: u64, bytes: &[u8], frames: &mut Vec<u8>) {
        frames.push(self as u8);
        frames.extend(number.to_le_bytes());
        push_item(bytes, frames);
    }
}

pub fn push_item(item: &[u8], items: &mut Vec<u8>) {
    items.extend((item.len() as u32).to_le_bytes());
    items.extend(item);
}

pub fn items(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let item;
        (item, bytes) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        Some(item)
    })
}

/// The items are the function, and then each call's key and arguments. The name is for people who list tasks.
pub fn task_body(name: &[u8], items: &[u8]) -> Vec<u8> {
    [name, b" ", BASE64_STANDARD.encode(items).as_bytes()].concat()
}

/// A task's result. A worker may leave out calls at the end of a task, if the others took long.
pub struct Answers(Vec<u8>);

impl Answers {
    pub fn read(json: &str) -> Option<Self> {
        let answers = Self(BASE64_STANDARD.decode(serde_json::from_str::<&str>(json).ok()?).ok()?);
        let has_one = answers.each().next().is_some();
        has_one.then_some(answers)
    }

    /// How long the calls took together.
    pub fn micros(&self) -> u64 {
        items(&self.0).next().and_then(|item| item.try_into().ok()).map_or(u64::MAX, u64::from_le_bytes)
    }

    /// Each call's key and answer.
    pub fn each(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut items = items(&self.0).skip(1);
        std::iter::from_fn(move || items.next().zip(items.next()))
    }
}
