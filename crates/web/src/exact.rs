//! Tasks and attempts as JSON that loses nothing. A JSON string cannot hold bytes that are not UTF-8, so a body or a
//! standard output that has some is also given in base64.

use base64::prelude::{BASE64_STANDARD, Engine};
use scalebox_model::Text;
use scalebox_protocol::{AttemptView, TaskView};
use serde::Serialize;
use utoipa::ToSchema;

pub fn base64_unless_utf8(text: &Text) -> Option<String> {
    str::from_utf8(&text.0).is_err().then(|| BASE64_STANDARD.encode(&text.0))
}

#[derive(Serialize, ToSchema)]
pub struct ExactTask {
    #[serde(flatten)]
    pub view: TaskView,
    /// The body's bytes, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl From<TaskView> for ExactTask {
    fn from(view: TaskView) -> Self {
        Self { body_base64: base64_unless_utf8(&view.body), view }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ExactAttempt {
    #[serde(flatten)]
    view: AttemptView,
    /// The bytes of standard output, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
}

impl From<AttemptView> for ExactAttempt {
    fn from(view: AttemptView) -> Self {
        Self { stdout_base64: base64_unless_utf8(&view.stdout), view }
    }
}
