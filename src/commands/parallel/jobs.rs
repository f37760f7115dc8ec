//! From rows of input to jobs: one row each, or many.

use super::command::{Command, Job};
use crate::sources::Rows;
use anyhow::Result;
use scalebox_model::Columns;
use std::collections::VecDeque;
use std::iter::Peekable;
use std::sync::Arc;

/// Where GNU parallel ends a line of many arguments, so that jobs get the same ones.
const LINE_BYTES: usize = 63_663;

pub struct Jobs {
    rows: Peekable<Rows>,
    command: Arc<Command>,
    most_rows: usize,
    /// For `-m` and `-X`: the rows of the last job are shared out among this many.
    spread: usize,
    cut: VecDeque<Vec<Columns>>,
    last_number: u64,
}

impl Jobs {
    pub fn new(rows: Rows, command: Arc<Command>, most_rows: usize, spread: usize) -> Self {
        Self { rows: rows.peekable(), command, most_rows, spread, cut: VecDeque::new(), last_number: 0 }
    }

    fn take_rows(&mut self, first: Columns) -> Vec<Columns> {
        let (command, number) = (&self.command, self.last_number + 1);
        let length = |rows: &[&[Vec<u8>]]| command.line(&Job { number, columns: rows.concat(), rows: 1 }, 1).len();
        let mut total = length(&[&first]);
        let mut rows = vec![first];
        let mut fits = |row: &Result<Columns>| {
            row.as_ref().is_ok_and(|row| {
                total += length(&[row, row]).saturating_sub(length(&[row]));
                total <= LINE_BYTES
            })
        };
        while rows.len() < self.most_rows
            && let Some(Ok(row)) = self.rows.next_if(&mut fits)
        {
            rows.push(row);
        }
        rows
    }
}

impl Iterator for Jobs {
    type Item = Result<Job>;

    fn next(&mut self) -> Option<Result<Job>> {
        if self.cut.is_empty() {
            let rows = match self.rows.next()? {
                Ok(row) if self.most_rows == 1 => vec![row],
                Ok(row) => self.take_rows(row),
                Err(error) => return Some(Err(error)),
            };
            match self.spread > 1 && self.rows.peek().is_none() {
                true => self.cut.extend(rows.chunks(rows.len().div_ceil(self.spread)).map(Vec::from)),
                false => self.cut.push_back(rows),
            }
        }
        let rows = self.cut.pop_front()?;
        self.last_number += 1;
        Some(Ok(Job { number: self.last_number, rows: rows.len(), columns: rows.into_iter().flatten().collect() }))
    }
}
