//! End-to-end tests that need Docker, namespaces or other parts of the machine. One topic a file.
//!
//! `cargo test` leaves them out; `.ci/run` installs what they need and runs `cargo test --test system`.

#[path = "../support/mod.rs"]
pub mod support;

mod backup;
mod chaos;
mod clock;
mod containers;
mod database;
mod database_login;
mod engines;
mod executor;
mod fail_over;
mod file_copy;
mod full_disk;
mod git_lfs;
mod gnu_parallel;
mod go_router;
mod gpu_containers;
mod grid_engine;
mod housekeeping;
mod learned_memory;
mod limits;
mod machine;
mod mounts;
mod mpi;
mod namespace;
mod original;
mod pipelines;
mod power_loss;
mod shortages;
mod sick_hosts;
mod slurm;
mod snakemake;
mod ssh;
mod stores;
mod three_hosts;
mod upgrades;
mod web;
