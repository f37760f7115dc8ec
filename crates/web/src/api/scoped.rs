//! Whose semaphores or variables a request means. As on the command line, a name may be a regex that selects many.

use super::tasks::vtask_view;
use crate::error::{Handled, Problem};
use crate::server::Server;
use axum::extract::{FromRequestParts, Path, Query as Params};
use axum::http::{StatusCode, request::Parts};
use axum::{Json, RequestPartsExt};
use scalebox_model::{AppId, VtaskId};
use scalebox_protocol::{Name, Scope, Selected};
use serde::Deserialize;
use std::collections::BTreeMap;
use utoipa::IntoParams;

/// By name, whether one or many were selected.
pub(super) type Values<T> = Handled<Json<BTreeMap<String, T>>>;

/// With no app in the path, the scope is the server's. In the path of a list there is no name, and it is empty.
pub(super) struct Scoped {
    pub scope: Scope,
    pub name: Name,
}

#[derive(Deserialize)]
struct PathParts {
    app: Option<AppId>,
    #[serde(default, alias = "pattern")]
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Owner {
    /// One of the app's vtasks, whose own names are meant.
    vtask: Option<u64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Reading {
    /// Read the name as a regex. Without this, only one that starts with `^` or holds `.*` or `.+` is.
    #[serde(default)]
    regex: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Names {
    /// Only names that start with this, which may be a regex.
    #[serde(default)]
    pub pattern: String,
}

impl FromRequestParts<()> for Scoped {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &()) -> Handled<Self> {
        let unreadable = |why: String| Problem::new(StatusCode::BAD_REQUEST, why);
        let Path(PathParts { app, name }) = parts.extract().await.map_err(|why| unreadable(format!("{why}")))?;
        let Params(Owner { vtask }) = parts.extract().await.map_err(|why| unreadable(format!("{why}")))?;
        let Params(Reading { regex }) = parts.extract().await.map_err(|why| unreadable(format!("{why}")))?;
        let scope = match (app, vtask.map(VtaskId)) {
            (None, _) => Scope::Server,
            (Some(app), None) => Scope::App(app),
            (Some(app), Some(vtask)) => {
                if vtask_view(&parts.extract::<Server>().await?, vtask).await?.app_id != app {
                    return Err(Problem::not_found(format!("app {app} has no vtask {vtask}")));
                }
                Scope::Vtask(vtask)
            }
        };
        Ok(Self { scope, name: Name { text: name, is_regex: regex } })
    }
}

pub(super) fn by_name<T>(name: String, selected: Selected<T>) -> Json<BTreeMap<String, T>> {
    Json(match selected {
        Selected::One(value) => [(name, value)].into(),
        Selected::Many(values) => values.into_iter().collect(),
    })
}
