//! A report as one page, with no script and nothing to load.

use super::format::duration;
use super::{AppReport, ModuleReport, Section};
use crate::dashboard::{STYLE, policy_hash};

/// So that the first attempts are no bar as wide as the page.
const LEAST_STEPS: usize = 16;

/// Markup. Text becomes markup only through [`text`], which escapes it.
struct Html(String);

fn text(text: &str) -> Html {
    Html(text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;"))
}

/// `opening` is a tag's name and attributes, and never holds a user's text.
fn element(opening: &str, children: impl IntoIterator<Item = Html>) -> Html {
    let inner: String = children.into_iter().map(|child| child.0).collect();
    Html(format!("<{opening}>{inner}</{}>", opening.split(' ').next().unwrap_or_default()))
}

impl AppReport {
    pub fn html(&self) -> String {
        let findings = element("ul class=findings", self.findings().iter().map(|line| element("li", [text(line)])));
        let mut cards = vec![card("Summary", findings)];
        cards.extend((self.step_seconds > 0.0).then(|| self.activity()));
        cards.extend(self.sections().iter().map(table));
        let main = element("main", [element("h1", [text(&self.title())]), element("div id=report", cards)]);
        format!(
            "<!doctype html>\n<html lang=en><meta charset=utf-8>\n<meta name=viewport content=\"width=device-width\">\n\
             <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src {}\">\n{}\n\
             <style>{STYLE}</style>\n{}\n</html>\n",
            policy_hash(STYLE),
            element("title", [text(&self.title())]).0,
            main.0
        )
    }

    fn activity(&self) -> Html {
        let steps = self.modules.iter().map(|module| module.activity.len()).max().unwrap_or(0).max(LEAST_STEPS);
        let rows = self.modules.iter().flat_map(|module| [element("span", [text(&module.name)]), bars(module, steps)]);
        let title = format!("Attempts ended, over {}", duration(steps as f64 * self.step_seconds));
        card(&title, element("div class=activity", rows))
    }
}

fn card(title: &str, content: Html) -> Html {
    element("section class=card", [element("h2", [text(title)]), content])
}

fn bars(module: &ModuleReport, steps: usize) -> Html {
    let top = module.activity.iter().map(|(succeeded, failed)| succeeded + failed).max().unwrap_or(0).max(1);
    let bar = |class: &str, step: usize, base: u64, count: u64| {
        let y = top - base - count;
        (count > 0).then(|| element(&format!("rect class={class} x={step} y={y} width=0.85 height={count}"), []))
    };
    let bars = module.activity.iter().enumerate().flat_map(|(step, &(succeeded, failed))| {
        bar("succeeded", step, 0, succeeded).into_iter().chain(bar("failed", step, succeeded, failed))
    });
    element(&format!("svg class=bars viewBox=\"0 0 {steps} {top}\" preserveAspectRatio=none aria-hidden=true"), bars)
}

fn table(section: &Section) -> Html {
    let head = element("tr", section.columns.iter().map(|name| element("th", [text(name)])));
    let cell = |(column, value): (&&str, &String)| {
        element(if *column == "message" { "td class=text" } else { "td" }, [text(value)])
    };
    let rows = section.rows.iter().map(|row| element("tr", section.columns.iter().zip(row).map(cell)));
    let table = element("table", [element("thead", [head]), element("tbody", rows)]);
    card(section.title, element("div class=scroll tabindex=0", [table]))
}
