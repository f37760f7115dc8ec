//! Filter, score, preempt and pack: plain functions over integers.
