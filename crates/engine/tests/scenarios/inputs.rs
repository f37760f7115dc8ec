//! Streams of start tasks.

use crate::harness::*;

fn set_input(s: &mut Scenario, app: AppId, input: u64, state: InputState) {
    s.change(Change::SetInput { app, input: InputId(input), state });
}

/// The client has opened stream 1, and its one task so far has succeeded.
fn streaming_app() -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "");
    set_input(&mut s, app, 1, InputState::Open);
    s.add(app, "a");
    s.finish("a");
    (s, app)
}

#[test]
fn an_app_does_not_settle_while_a_stream_is_open() {
    let (mut s, app) = streaming_app();
    assert!(!s.progress(app).settled);
    assert_eq!(s.waits(app), [Wait::InputOpen { streams: 1 }]);
    set_input(&mut s, app, 1, InputState::Closed);
    assert!(s.progress(app).settled);
}

#[test]
fn a_stream_counts_equal_lines_across_its_requests_and_a_second_stream_adds_only_its_surplus() {
    let (mut s, app) = streaming_app();
    assert_eq!(s.add(app, "a"), 1);
    set_input(&mut s, app, 1, InputState::Closed);
    set_input(&mut s, app, 2, InputState::Open);
    assert_eq!([0; 3].map(|_| s.add(app, "a")), [0, 0, 1]);
}

#[test]
fn a_broken_stream_is_a_problem_until_its_list_is_sent_again() {
    let (mut s, app) = streaming_app();
    s.hang_up();
    assert_eq!(s.progress(app).problems, ["an input stream broke: its command ended before the end of its input"]);
    set_input(&mut s, app, 2, InputState::Open);
    set_input(&mut s, app, 2, InputState::Closed);
    assert_eq!(s.progress(app).problems, [""; 0]);
}

#[test]
fn a_stream_that_was_open_beside_a_broken_one_does_not_make_it_good() {
    let (mut s, app) = streaming_app();
    set_input(&mut s, app, 2, InputState::Open);
    set_input(&mut s, app, 1, InputState::Broken("bad line".into()));
    set_input(&mut s, app, 2, InputState::Closed);
    assert_eq!(s.progress(app).problems, ["an input stream broke: bad line"]);
}

#[test]
fn a_stream_breaks_after_a_restart_only_if_its_client_does_not_come_back() {
    let (mut s, app) = streaming_app();
    s.restart();
    s.advance(5 * SECOND);
    set_input(&mut s, app, 1, InputState::Open);
    s.advance(30 * SECOND);
    assert_eq!(s.waits(app), [Wait::InputOpen { streams: 1 }]);
    s.restart();
    s.advance(30 * SECOND);
    let problem = "an input stream broke: its command did not come back after the server restarted";
    assert_eq!(s.progress(app).problems, [problem]);
}
