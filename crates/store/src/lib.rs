//! The schema and queries that keep the engine's state.
