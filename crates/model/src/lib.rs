//! Ids, specs, tasks and the small languages of an app, with no I/O.

mod amount;
mod attempt;
mod backend;
mod cluster;
mod dependencies;
mod devices;
mod encoding;
mod expr;
mod files;
mod fit;
mod graph_file;
mod ids;
mod job_template;
mod launch;
pub mod limits;
mod loan;
mod log_path;
mod needs;
mod os_text;
mod placeholder;
mod platform_variables;
mod provenance;
mod request;
mod retry;
mod rule_text;
mod slots;
mod slurm;
mod space;
mod spec;
mod spelling;
mod splice;
mod strict_line;
mod submitter;
mod task;
mod task_line;
mod task_search;
mod time;
mod wait;
mod wiring;

pub use amount::*;
pub use attempt::*;
pub use backend::*;
pub use cluster::*;
pub use dependencies::*;
pub use devices::*;
pub use encoding::*;
pub use expr::*;
pub use files::*;
pub use fit::*;
pub use graph_file::*;
pub use ids::*;
pub use job_template::*;
pub use launch::*;
pub use loan::*;
pub use log_path::*;
pub use needs::*;
pub use os_text::*;
pub use placeholder::*;
pub use platform_variables::*;
pub use provenance::*;
pub use request::*;
pub use retry::*;
pub use slots::*;
pub use slurm::*;
pub use space::*;
pub use spec::*;
pub use spelling::*;
pub use splice::*;
pub use strict_line::*;
pub use submitter::*;
pub use task::*;
pub use task_line::*;
pub use task_search::*;
pub use time::*;
pub use wait::*;
pub use wiring::*;

/// `1 task`, `2 tasks`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Declares an enum whose variants are fixed words, the same in JSON, in messages and on the command line.
#[macro_export]
macro_rules! words {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$variant_meta])* #[serde(rename = $word)] $variant,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl $crate::utoipa::ToSchema for $name {}

        impl $crate::utoipa::PartialSchema for $name {
            fn schema() -> $crate::utoipa::openapi::RefOr<$crate::utoipa::openapi::Schema> {
                $crate::words_schema(&[$($word),+])
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.word())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|value| value.word().eq_ignore_ascii_case(text));
                found.copied().ok_or_else(|| format!("`{text}` is not one of {}", [$($word),+].join(", ")))
            }
        }
    };
}

#[doc(hidden)]
pub use utoipa;

/// How the HTTP API describes an enum of [`words!`].
pub fn words_schema(words: &[&str]) -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
    let text = utoipa::openapi::ObjectBuilder::new().schema_type(utoipa::openapi::Type::String);
    text.enum_values(Some(words.iter().copied())).into()
}

/// Reads yes, no, true or false in any case.
pub fn parse_bool(text: &str) -> Option<bool> {
    let is = |word: &str| text.eq_ignore_ascii_case(word);
    (is("yes") || is("true")).then_some(true).or((is("no") || is("false")).then_some(false))
}

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
