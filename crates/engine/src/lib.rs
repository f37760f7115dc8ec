//! The deterministic state machine that decides what runs where.
