//! What a task sees of each of its members, and their part of its key.

use scalebox_model::{DeclaredFiles, Fields, Member, ResultHash, Text};
use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

/// A line of `gathered.jsonl`.
#[derive(Serialize)]
struct Line<'a> {
    module: &'a str,
    body: &'a Text,
    fields: &'a Fields,
    outputs: &'a [String],
    stdout: &'a Text,
}

#[derive(Clone, Copy)]
pub struct MemberHash {
    pub result: ResultHash,
    line: ResultHash,
}

impl MemberHash {
    /// It also appends the member's line to `lines`.
    pub fn of(member: &Member, stdout: &Text, lines: &mut Vec<u8>) -> Self {
        let Member { module, body, fields, product, .. } = member;
        let (start, outputs) = (lines.len(), product.as_ref().map_or(&[][..], |product| &product.outputs));
        serde_json::to_writer(&mut *lines, &Line { module, body, fields, outputs, stdout }).expect("plain data");
        lines.push(b'\n');
        let line = xxh3_128(&lines[start..]).to_le_bytes();
        // A result that no host has vouched for is like no other task's.
        let result = product.as_ref().map_or(u128::from(member.task.0).to_le_bytes(), |product| product.hash);
        Self { result, line }
    }
}

/// Takes the members in order.
pub struct MembersHash {
    hasher: Xxh3Default,
    takes_lines: bool,
}

impl MembersHash {
    pub fn new(files: &DeclaredFiles) -> Self {
        Self { hasher: Xxh3Default::new(), takes_lines: files.key.as_ref().is_some_and(|key| key.reads_members) }
    }

    pub fn add(&mut self, member: &MemberHash) {
        self.hasher.update(&member.result);
        if self.takes_lines {
            self.hasher.update(&member.line);
        }
    }

    pub fn finish(&self) -> ResultHash {
        self.hasher.digest128().to_le_bytes()
    }
}
