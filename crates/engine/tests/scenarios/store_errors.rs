//! A read that fails is an error of the engine, never a closed gate or a missing row.

use crate::harness::*;
use crate::vtasks::PIPELINE;
use std::panic::{AssertUnwindSafe, catch_unwind};

fn story(s: &mut Scenario) {
    let app = s.submit(PIPELINE, "a@n1");
    s.add(app, "b");
    s.explain(app);
    s.call("a", create_semaphore(app, "left", 1)).unwrap();
    s.finish_and_emit("a", "core:x tail:end");
    s.reboot("n1");
    s.set_status(app, AppStatus::Cancelled);
    s.progress(app);
}

#[test]
fn each_failed_read_reaches_the_server() {
    for reads in 0.. {
        let mut s = Scenario::new(&["h0", "n1"]);
        s.store.fail_read_after(Some(reads));
        // The harness panics at an error of the engine.
        match catch_unwind(AssertUnwindSafe(|| story(&mut s))) {
            Err(panic) => assert!(panic.downcast_ref::<String>().unwrap().contains("StoreError(\"disk I/O error")),
            Ok(()) => {
                assert_eq!(s.store.fail_read_after(None), Some(0), "the failure of read {reads} was swallowed");
                return;
            }
        }
    }
}
