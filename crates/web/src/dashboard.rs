//! The dashboard: one page that holds its own style and script, and gets all else from the API.

use axum::http::header;
use axum::response::{Html, IntoResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::sync::LazyLock;

pub(crate) const STYLE: &str = include_str!("../assets/style.css");

const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("../assets/dom.js"),
    include_str!("../assets/parts.js"),
    include_str!("../assets/graph.js"),
    include_str!("../assets/timeline.js"),
    include_str!("../assets/app.js"),
    include_str!("../assets/tasks.js"),
    include_str!("../assets/cluster.js"),
    include_str!("../assets/main.js"),
);

static PAGE: LazyLock<String> = LazyLock::new(|| {
    let page = include_str!("../assets/page.html");
    page.replace("<style>", &format!("<style>{STYLE}")).replace("<script>", &format!("<script>{SCRIPT}"))
});

/// The browser runs this script and no other, and loads nothing from elsewhere.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let (script, style) = (policy_hash(SCRIPT), policy_hash(STYLE));
    format!(
        "default-src 'none'; script-src {script}; style-src {style}; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

pub(crate) fn policy_hash(source: &str) -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, source.as_bytes())))
}

pub(crate) async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(PAGE.as_str()))
}
