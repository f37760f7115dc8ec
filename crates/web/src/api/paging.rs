//! Lists come a page at a time, in id order.

use crate::error::{Handled, Problem};
use axum::Json;
use scalebox_model::limits;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

const DEFAULT_PAGE_ITEMS: u32 = 100;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Paging {
    /// The `next` of the page before.
    after: Option<u64>,
    /// The most items on a page [default: 100]
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
}

/// A page may be short, or even empty, and still have a next one.
#[derive(Serialize, ToSchema)]
pub(super) struct Page<T> {
    pub items: Vec<T>,
    /// The `after` of the next page. Null on the last.
    pub next: Option<u64>,
}

impl Paging {
    pub fn after<Id: From<u64>>(&self) -> Id {
        self.after.unwrap_or(0).into()
    }

    pub fn limit(&self) -> Handled<u32> {
        let limit = Some(self.limit.unwrap_or(DEFAULT_PAGE_ITEMS));
        let why = || Problem::invalid(format!("limit: it must be from 1 to {}", limits::HTTP_PAGE_ITEMS));
        limit.filter(|limit| (1..=limits::HTTP_PAGE_ITEMS).contains(limit)).ok_or_else(why)
    }

    /// From a list that is whole.
    pub fn page<T>(&self, mut items: Vec<T>, id: impl Fn(&T) -> u64) -> Handled<Json<Page<T>>> {
        let limit = self.limit()? as usize;
        items.retain(|item| id(item) > self.after());
        items.sort_by_key(&id);
        let next = (items.len() > limit).then(|| id(&items[limit - 1]));
        items.truncate(limit);
        Ok(Json(Page { items, next }))
    }

    /// From what the store has after `after`. It may have stopped early, so only an empty page is the last.
    pub fn stored_page<T>(&self, items: Vec<T>, id: impl Fn(&T) -> u64) -> Handled<Json<Page<T>>> {
        let mut page = self.page(items, &id)?;
        page.next = page.items.last().map(id);
        Ok(page)
    }
}
