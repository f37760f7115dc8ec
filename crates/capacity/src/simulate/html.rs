//! The report: one page that needs no script and no network.

use super::metrics::{Outcome, Point, seconds};
use super::{Scenario, text};
use scalebox_placement::Policy;

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem } p, figcaption { color: #4b535d; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)); gap: 1rem }
figure { margin: 0 } svg { width: 100% } svg text { font-size: 12px; fill: #4b535d }
line { stroke: #d8dee4 } polyline { fill: none; stroke: currentColor; stroke-width: 2 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2rem .8rem; border-bottom: 1px solid #d8dee4; text-align: right }
tr > :first-child { text-align: left; padding-left: 0 } b { margin-right: 1.5rem }
";
/// The plot's edges in a drawing of 480 by 230.
const LEFT: f64 = 50.0;
const RIGHT: f64 = 450.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 190.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Colours and dashes that stay apart for the colour-blind and in print.
fn look(policy: Policy) -> (&'static str, &'static str) {
    match policy {
        Policy::Default => ("#0072b2", "none"),
        Policy::BestFit => ("#d55e00", "7 3"),
        Policy::Spread => ("#009e73", "2 3"),
    }
}

pub(super) fn page(scenario: &Scenario, outcomes: &[Outcome]) -> String {
    let legend = outcomes
        .iter()
        .map(|outcome| format!("<b style=\"color:{}\">■ {}</b>", look(outcome.policy).0, outcome.policy));
    let legend: String = legend.collect();
    let resource = |(at, name): (usize, &String)| {
        let allocated = chart(scenario, outcomes, "Allocated", &|point| point.allocation[at]);
        let stranded = chart(scenario, outcomes, "Stranded", &|point| point.stranded[at]);
        format!("<h2>{}</h2><div class=\"charts\">{allocated}{stranded}</div>\n", escape(name))
    };
    let charts: String = scenario.problem.resources.iter().enumerate().map(resource).collect();
    let row = |(at, cells): (usize, Vec<String>)| {
        let tag = if at == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>\n",
            cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect::<String>()
        )
    };
    let rows: String = text::rows(outcomes).into_iter().enumerate().map(row).collect();
    let rejections: String = text::rejections(outcomes).map(|line| format!("<p>{}</p>\n", escape(&line))).collect();
    let (requests, hosts) = (scenario.workload.items.len(), scenario.workload.hosts.len());
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>Scalebox simulation</title><style>{STYLE}</style>\n<h1>{requests} requests on {hosts} hosts</h1>\n\
         <p>Shares of all hosts' capacity. Stranded is what is free on a host in use, weighted by the chance that a \
         request which wants it does not fit there.</p><p>{legend}</p>\n{charts}<h2>Figures</h2><table>{rows}</table>\n\
         {rejections}</html>\n"
    )
}

fn chart(scenario: &Scenario, outcomes: &[Outcome], title: &str, share: &dyn Fn(&Point) -> f64) -> String {
    let points = || outcomes.iter().flat_map(|outcome| &outcome.timeline);
    let first = points().map(|point| point.at).min().unwrap_or(0);
    let since = |point: &Point| if scenario.timed { seconds(point.at - first) } else { point.at as f64 };
    let (xs, ys) =
        (ticks(points().map(since).fold(1.0, f64::max)), ticks(points().map(share).fold(0.01, f64::max) * 100.0));
    let x = |value: f64| LEFT + (RIGHT - LEFT) * value / xs[xs.len() - 1];
    let y = |percent: f64| BOTTOM - (BOTTOM - TOP) * percent / ys[ys.len() - 1];
    let label = |x: f64, y: f64, anchor: &str, text: String| {
        format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>")
    };

    let unit = if scenario.timed { "seconds since the first arrival" } else { "requests tried" };
    let mut drawing = label((LEFT + RIGHT) / 2.0, BOTTOM + 34.0, "middle", unit.into());
    drawing.extend(xs.iter().map(|tick| label(x(*tick), BOTTOM + 16.0, "middle", tick.to_string())));
    for tick in &ys {
        drawing += &format!("<line x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{0:.1}\" y2=\"{0:.1}\"/>", y(*tick));
        drawing += &label(LEFT - 6.0, y(*tick) + 4.0, "end", format!("{tick}%"));
    }
    for outcome in outcomes {
        let (colour, dashes) = look(outcome.policy);
        let line: String = outcome
            .timeline
            .iter()
            .map(|point| format!("{:.1},{:.1} ", x(since(point)), y(share(point) * 100.0)))
            .collect();
        drawing += &format!("<polyline style=\"color:{colour}\" stroke-dasharray=\"{dashes}\" points=\"{line}\"/>");
    }
    format!(
        "<figure><figcaption>{title}</figcaption><svg viewBox=\"0 0 480 230\" role=\"img\" aria-label=\"{title}\">{drawing}</svg></figure>"
    )
}

/// Up to six round values from 0 to at least `most`.
fn ticks(most: f64) -> Vec<f64> {
    let magnitude = 10_f64.powf((most / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * magnitude * 5.0 >= most).unwrap_or(10.0) * magnitude;
    (0..=(most / step).ceil() as u32).map(|count| (f64::from(count) * step * 1e3).round() / 1e3).collect()
}
