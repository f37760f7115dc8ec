//! End-to-end tests of the binary that need nothing but a Linux machine. One topic a file.

#[path = "../support/mod.rs"]
pub mod support;

mod bad_input;
