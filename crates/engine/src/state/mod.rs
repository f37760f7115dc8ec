//! The engine's records, and how they are loaded and saved.

pub(crate) mod entities;
mod load;
pub(crate) mod table;
pub(crate) mod task;
pub(crate) mod timers;
pub(crate) mod vtask;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
