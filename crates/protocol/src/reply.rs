//! The answers to requests. The store keeps the answers to changes as JSON, so their variants' names are pinned.

use crate::{
    AppView, AttemptRow, AttemptView, ClusterView, EventView, Explanation, HostView, LiveOutput, ModuleView,
    OutputPage, Progress, QuotaView, SlotView, Span, StatusView, Summary, TaskPage, TaskView, TokenView, VtaskView,
};
use scalebox_model::{AppId, Invocation, Role, TaskId, Text, VtaskId};
use serde::{Deserialize, Serialize};

pub type Answer = Result<Reply, Refusal>;

/// A type that some request names as its reply.
pub trait FromReply: Sized {
    fn from_reply(reply: Reply) -> Result<Self, WrongReply>;

    /// A reply of the wrong kind counts as a refusal.
    fn from_answer(answer: Answer) -> Result<Self, Refusal> {
        Self::from_reply(answer?).map_err(|wrong| RefusalKind::Invalid.because(wrong.to_string()))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the server gave an answer of the wrong kind: {0:?}")]
pub struct WrongReply(Box<Reply>);

macro_rules! from_reply {
    ($type:ty, $($pattern:pat => $value:expr),+) => {
        impl FromReply for $type {
            fn from_reply(reply: Reply) -> Result<Self, WrongReply> {
                match reply {
                    $($pattern => Ok($value),)+
                    other => Err(WrongReply(other.into())),
                }
            }
        }
    };
}

/// Defines [`Reply`]. Most of its variants hold one value, whose type is then read from that variant.
macro_rules! replies {
    ($($(#[$doc:meta])* $name:ident($type:ty),)*) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub enum Reply {
            Done,
            Created { app: AppId, added: Added, warnings: Vec<String> },
            Task(Box<TaskView>, Vec<AttemptView>),
            $($(#[$doc])* $name($type),)*
        }
        $(from_reply!($type, Reply::$name(value) => value);)*
    };
}

replies! {
    Added(Added),
    Count(u64),
    Number(i64),
    /// In name order.
    Numbers(Vec<(String, i64)>),
    Text(String),
    /// In name order.
    Texts(Vec<(String, String)>),
    Names(Vec<String>),
    Bytes(Text),
    AppId(AppId),
    VtaskId(VtaskId),
    Status(StatusView),
    Apps(Vec<AppView>),
    Modules(Vec<ModuleView>),
    Slots(Vec<SlotView>),
    Hosts(Vec<HostView>),
    Clusters(Vec<ClusterView>),
    Quotas(Vec<QuotaView>),
    Tokens(Vec<TokenView>),
    Invocation(Box<Invocation>),
    Explanation(Explanation),
    Progress(Progress),
    Tasks(Vec<TaskView>),
    TaskPage(TaskPage),
    Members(Vec<crate::MemberOutput>),
    UsualSeconds(Vec<(Option<String>, f64)>),
    Attempts(Vec<AttemptRow>),
    Spans(Vec<Span>),
    Summary(Summary),
    Report(Box<crate::ReportData>),
    Pruned(crate::Pruned),
    LiveOutput(Option<LiveOutput>),
    Output(OutputPage),
    Results(crate::ResultPage),
    TaskIds(Vec<TaskId>),
    Vtasks(Vec<VtaskView>),
    Events(Vec<EventView>),
    OutputClaims(Vec<crate::OutputClaim>),
    CacheCleared(crate::CacheCleared),
    RemoteCommand(Option<crate::RemoteCommand>),
    Role(Role),
    Dashboard(Dashboard),
}

impl Reply {
    /// For a caller that may not see the secrets which a shell has put into a command line.
    pub fn hide_commands(&mut self) {
        match self {
            Self::Task(_, attempts) => attempts.iter_mut().for_each(|attempt| attempt.command = None),
            Self::Attempts(rows) => rows.iter_mut().for_each(|row| row.attempt.command = None),
            Self::Report(data) => data.ran.iter_mut().for_each(|ran| ran.command = None),
            _ => {}
        }
    }
}

from_reply!((), Reply::Done => ());
from_reply!(Created, Reply::Created { app, added, warnings } => Self { app, added, warnings });
from_reply!((TaskView, Vec<AttemptView>), Reply::Task(task, attempts) => (*task, attempts));
from_reply!(Selected<i64>, Reply::Number(value) => Self::One(value), Reply::Numbers(values) => Self::Many(values));
from_reply!(Selected<String>, Reply::Text(value) => Self::One(value), Reply::Texts(values) => Self::Many(values));

pub struct Created {
    pub app: AppId,
    pub added: Added,
    pub warnings: Vec<String>,
}

/// The value of the one semaphore or variable that a name selects, or of all that a regex does, in name order.
pub enum Selected<T> {
    One(T),
    Many(Vec<(String, T)>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dashboard {
    /// The URL on loopback at which the server now speaks HTTP.
    pub address: String,
    pub token: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Added {
    pub created: u64,
    /// Exact repeats, and clashes under IGNORE.
    pub skipped: u64,
    /// The first task, whether it is new or was there.
    pub first: Option<TaskId>,
    /// Names a task whose request no present host could meet.
    #[serde(default)]
    pub warning: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalKind {
    Invalid,
    NotFound,
    /// A task or semaphore of that identity exists.
    Clash,
    Denied,
    /// The calling attempt has been superseded.
    Stale,
    /// The store cannot be written, as when its disk is full. Nothing was changed.
    Unwritable,
    /// Another server gives no answer.
    Unreachable,
}

impl Refusal {
    pub fn invalid(message: String) -> Self {
        RefusalKind::Invalid.because(message)
    }
}

impl RefusalKind {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into() }
    }
}
