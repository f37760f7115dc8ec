//! A file that reserves disk space. A server that starts on a full disk deletes it, since even reading the store needs
//! a little room.

use scalebox_protocol::{Home, private_file};
use std::io::{self, Read};

const NAME: &str = "reserve";
const BYTES: u64 = 128 << 10;

pub(crate) fn release_if_full(home: &Home) {
    if !has_room(home) {
        let _there_may_be_none = std::fs::remove_file(home.0.join(NAME));
    }
}

pub(crate) fn set_aside(home: &Home) {
    let fill = || {
        let mut file = private_file().append(true).open(home.0.join(NAME))?;
        io::copy(&mut io::repeat(1).take(BYTES.saturating_sub(file.metadata()?.len())), &mut file)
    };
    if has_room(home)
        && let Err(error) = fill()
    {
        crate::log(format!("cannot set disk space aside: {error}"));
    }
}

fn has_room(home: &Home) -> bool {
    rustix::fs::statvfs(&home.0).is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 4 * BYTES)
}
