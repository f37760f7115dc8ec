//! The loop: take a batch of inputs, apply, commit once, release effects.
